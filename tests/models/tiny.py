"""Tiny random Hugging Face and timm models in folders, and made-up reviews for them."""

import json
import random

import timm
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

MOODS = {"liked": ["good", "lovely", "fine"], "disliked": ["bad", "awful", "dull"]}
FILLERS = ["the", "film", "plot", "was", "very", "quite", "so", "cast"]
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[END]", *FILLERS, *MOODS["liked"], *MOODS["disliked"]]


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def _tokenizer(template=None, **special):
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    if template:
        core.post_processor = template
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", **special)


def bert(folder, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=24,
        initializer_range=0.2,
    )
    # Like many published encoders, it has no pooler, which a classifier must then learn.
    transformers.BertModel(config, add_pooling_layer=False).to(dtype).save_pretrained(folder)
    template = processors.TemplateProcessing("[CLS] $A", "[CLS] $A $B:1", [("[CLS]", 2)])
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    _tokenizer(template, pad_token="[PAD]", model_input_names=inputs).save_pretrained(folder)
    return str(folder)


def gpt(folder):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 24, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=3, eos_token_id=3, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    _tokenizer(eos_token="[END]").save_pretrained(folder)
    return str(folder)


def resnet(folder):
    torch.manual_seed(0)
    reading = {"input_size": (3, 40, 40), "mean": (0.2, 0.4, 0.6), "std": (0.5, 0.25, 0.125)}
    model = timm.create_model("test_resnet")
    timm.models.save_for_hf(model, folder, safe_serialization=True, data_config=reading)
    return str(folder)


def reviews(count, seed=0):
    draw, rows = random.Random(seed), []
    for mood in draw.choices(list(MOODS), k=count):
        words = [*draw.choices(FILLERS, k=draw.randint(2, 6)), draw.choice(MOODS[mood])]
        rows.append({"text": " ".join(words), "mood": mood})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
