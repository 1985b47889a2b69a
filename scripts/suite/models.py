"""The suite's models: ordinary PyTorch, sized to train in seconds on one core."""

from itertools import pairwise

import torch
from torch import Tensor, nn

ALPHABET = "\n" + "".join(map(chr, range(32, 127)))
CONTEXT = 32
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def batchnorm_cnn() -> nn.Module:
    """For 3x32x32 images. Strides stand in for pooling, which is slow on a CPU."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 16, 32, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64 * 2 * 2, 10))


def plain_cnn() -> nn.Module:
    """For 1x28x28 images, with no normalisation."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


class RowGRU(nn.Module):
    """Reads a 1x28x28 image a row at a time and classifies it from the last state."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.gru = nn.GRU(28, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        _, state = self.gru(images.squeeze(1))
        return self.head(state[-1])


class CharTransformer(nn.Module):
    """Causal, from characters (N, T) to logits (N, classes, T), as `cross_entropy` takes them."""

    def __init__(self, width: int = 32, depth: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.characters = nn.Embedding(len(ALPHABET), width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 2, 2 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, characters: Tensor) -> Tensor:
        length = characters.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=characters.device)
        positions = torch.arange(length, device=characters.device)
        # Dropout on the embeddings only: on a CPU its masks cost more than the blocks' products.
        hidden = self.dropout(self.characters(characters) + self.positions(positions))
        for block in self.blocks:
            hidden = block(hidden, src_mask=mask, is_causal=True)
        return self.head(self.norm(hidden)).transpose(1, 2)


def frozen_resnet_trunk() -> nn.Module:
    """Pretrained ResNet-18 up to `layer2`, the part that is not fine-tuned."""
    net = _pretrained_resnet18()
    return nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1, net.layer2).eval()


def frozen_resnet_body() -> nn.Module:
    """Pretrained ResNet-18 without its head."""
    net = _pretrained_resnet18()
    net.fc = nn.Identity()
    return net.to(memory_format=torch.channels_last).eval()


def resnet_top() -> nn.Module:
    """Pretrained `layer3` under a new head. `layer4` is left out: it has 8 of the 11M weights."""
    net = _pretrained_resnet18()
    return nn.Sequential(net.layer3, net.avgpool, nn.Flatten(), nn.Linear(256, 10))


def whole_resnet() -> nn.Module:
    """All of pretrained ResNet-18 under a new head, on images enlarged to 64x64."""
    net = _pretrained_resnet18()
    net.fc = nn.Linear(512, 10)
    return nn.Sequential(nn.Upsample(size=64, mode="bilinear"), net)


class MiniLM(nn.Module):
    """All of MiniLM, word embeddings included, under a new head of two classes."""

    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.net = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=2)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, attention_mask=tokens != self.net.config.pad_token_id).logits


class LoraGPT2(nn.Module):
    """distilgpt2 with adapters of rank 8 on its attention, from tokens to (N, T, tokens)."""

    def __init__(self) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        self.net = get_peft_model(AutoModelForCausalLM.from_pretrained(DISTILGPT2), adapters)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, use_cache=False).logits


class Dinov2(nn.Module):
    """All of DINOv2-small under a new head, on images enlarged to 4x4 patches."""

    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.enlarge = nn.Upsample(size=56, mode="bilinear")
        self.net = AutoModelForImageClassification.from_pretrained(
            "facebook/dinov2-small", num_labels=10
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.net(self.enlarge(images)).logits


def _pretrained_resnet18() -> nn.Module:
    # Imported late so that the other seven tasks neither need nor wait for these packages.
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    net = resnet18()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net
