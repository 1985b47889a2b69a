"""Models that compute their own loss train on it, and it is the loss that a run reports."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

import dasgd_node
from dasgd_node import InputError
from dasgd_node.data.datasets import given_source
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.gate import Gate
from dasgd_node.topology.reading import parse_topology
from tests.harness import ROOT, ring

WORDS, LENGTH, ROWS = 12, 6, 24


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(model, sites, **settings):
    """The trained model and the summary. Each site is tested on its own training data."""
    summaries = []
    settings = {"iterations": 3, "on_finish": summaries.append} | settings
    return dasgd_node.simulate(model, [(own, own) for own in sites], **settings), summaries[0]


def bert(head, **config):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=WORDS, intermediate_size=8, **sizes, **config)
    return getattr(transformers, f"BertFor{head}")(config)


def gpt2(width=8):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_positions": LENGTH, "n_embd": width, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def t5():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def texts(labels, longest=LENGTH):
    """Samples of random words. `labels` maps the words and their mask to further keys."""
    samples = []
    for _ in range(ROWS):
        words = torch.randint(WORDS, (LENGTH,))
        mask = torch.arange(LENGTH) < torch.randint(2, longest + 1, ())
        samples.append({"input_ids": words, "attention_mask": mask.long(), **labels(words, mask)})
    return samples


def each_word(words, mask):
    return {"labels": words.where(mask, -100)}


def by_class(logits, labels):
    return (logits.argmax(-1) == labels)[labels >= 0].float().mean()


def by_next_word(logits, labels):
    return by_class(logits[:, :-1], labels[:, 1:])


# Each model with its labels, and its accuracy.
HEADS = {
    "classes": (
        lambda: bert("SequenceClassification", num_labels=3),
        lambda words, mask: {"labels": words[0] % 3},
        by_class,
    ),
    "several labels": (
        lambda: bert("SequenceClassification", num_labels=3),
        lambda words, mask: {"labels": (words[:3] % 2).float()},
        lambda logits, labels: ((logits > 0) == labels).float().mean(),
    ),
    "regression": (
        lambda: bert("SequenceClassification", num_labels=1),
        lambda words, mask: {"labels": words[0] * 10.0},
        None,
    ),
    "answers": (
        lambda: bert("QuestionAnswering"),
        lambda words, mask: {"start_positions": words[0] % 2, "end_positions": words[1] % 2},
        None,
    ),
    "masked words": (lambda: bert("MaskedLM"), each_word, by_class),
    "next word": (gpt2, each_word, by_next_word),
    "next word with LoRA": (lambda: lora(gpt2()), each_word, by_next_word),
    "translation": (t5, each_word, by_class),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_hugging_face_models_scores_are_its_own_over_all_labels(head):
    build, labels, accuracy = HEADS[head]
    sites = [texts(labels, longest=2), texts(labels)]
    model, summary = run(build(), sites)
    everything = default_collate(sites[0] + sites[1])
    output = model(**everything)
    assert summary["test_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    expected = accuracy and pytest.approx(accuracy(output.logits, everything["labels"]).item())
    assert summary.get("test_accuracy") == expected


def test_a_language_model_does_not_learn_to_copy_random_words():
    _, summary = run(gpt2(), [texts(each_word) * 2, texts(each_word) * 2], iterations=60)
    assert summary["test_accuracy"] < 0.5


def learner_of(model, data, **training):
    topology = parse_topology(ring(2, model="given", data="given", training=training), ROOT)
    task = Task(topology, "n0", Given(model, given_source(data)), 0)
    return task.learner(task.negotiate(Gate.alone("n0")))


def test_gpt2s_layers_count_as_matrices():
    matrices = learner_of(gpt2(), texts(each_word)).flat.matrices
    assert matrices == [(8, 8), (8, 24), (8, 32), (32, 8)]


def test_peers_with_few_and_many_labels_find_the_optimum_of_all_labels():
    """One site has a label 0 a sample and the other three labels 1, so 1 has a share of 3/4."""
    inputs = torch.zeros(32, 3, 1)
    sites = [(inputs, torch.tensor(labels).expand(32, 3)) for labels in ([0, 9, 9], [1, 1, 1])]
    model, summary = run(nn.Linear(1, 2), sites, ignore_index=9, batch_size="full", iterations=200)
    assert model.bias.softmax(0)[1].item() == pytest.approx(0.75, abs=1e-3)
    assert summary["test_accuracy"] == pytest.approx(0.75)
    assert summary["test_loss"] == pytest.approx(0.5623, abs=1e-3)


def test_a_detectors_loss_is_the_sum_of_its_parts():
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    detector = FCOS(backbone, 2, min_size=32, max_size=32, anchor_generator=anchors)
    boxes = torch.tensor([[2.0, 2, 20, 20], [10, 12, 30, 30]])
    samples = [
        (torch.rand(3, 32, 32), {"boxes": boxes[:n], "labels": torch.ones(n).long()})
        for n in (1, 2, 2, 1)
    ]
    loader = DataLoader(samples, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    model, summary = run(detector, [loader, loader])
    parts = model.train()(*loader.collate_fn(samples))
    assert summary["test_loss"] == pytest.approx(sum(parts.values()).item(), rel=1e-5)
    assert summary["test_bbox_regression"] == pytest.approx(parts["bbox_regression"].item())


def signs(count=ROWS):
    inputs = torch.randn(count, 4)
    return inputs, (inputs.sum(1) > 0).long()


def joined(sites):
    return [torch.cat(parts) for parts in zip(*sites, strict=True)]


@pytest.mark.filterwarnings("ignore:You are trying to")
def test_a_lightning_modules_loss_is_its_training_steps():
    class Smoothed(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)

        def training_step(self, batch, batch_idx):
            loss = functional.cross_entropy(self.layer(batch[0]), batch[1], label_smoothing=0.1)
            self.log("train_loss", loss)
            return loss

    model, summary = run(Smoothed(), sites := [signs(), signs()])
    inputs, labels = joined(sites)
    assert summary["test_loss"] == pytest.approx(model.training_step((inputs, labels), 0).item())
    assert summary["test_accuracy"] == pytest.approx(by_class(model.layer(inputs), labels).item())


def reconstruction(model, batch):
    errors = model(batch) - batch
    return {"loss": errors.square().mean(), "gap": errors.abs().mean()}


@pytest.mark.parametrize("step", [reconstruction, f"{__name__}:reconstruction"])
def test_a_step_trains_on_samples_with_no_target(step):
    sites = [list(torch.randn(ROWS, 3)) for _ in range(2)]
    start, everything = nn.Linear(3, 3), torch.stack(sites[0] + sites[1])
    model, summary = run(start, sites, step=step, iterations=50)
    for name, value in reconstruction(model, everything).items():
        assert summary[f"test_{name}"] == pytest.approx(value.item(), rel=1e-4)
    assert summary["test_loss"] < 0.7 * reconstruction(start, everything)["loss"]


def test_a_segmentation_models_dict_is_scored_without_ignored_pixels_and_by_named_metrics():
    from torchvision.models.segmentation.fcn import FCN

    class Features(nn.Conv2d):
        def forward(self, x):
            return {"out": super().forward(x)}

    def pictures(void):
        masks = torch.randint(3, (ROWS, 4, 4), dtype=torch.uint8)
        masks[:, :void] = 255
        return torch.randn(ROWS, 2, 4, 4), masks

    metric = {"one": lambda output, target: 1.0, "classes": lambda out, _: out["out"].shape[1]}
    sites = [pictures(1), pictures(3)]
    start = FCN(Features(2, 4, 1), nn.Conv2d(4, 3, 1))
    model, summary = run(start, sites, ignore_index=255, metric=metric)
    inputs, masks = joined(sites)
    expected = functional.cross_entropy(model(inputs)["out"], masks.long(), ignore_index=255)
    assert summary["test_loss"] == pytest.approx(expected.item())
    assert (summary["test_one"], summary["test_classes"]) == pytest.approx((1, 3))


def test_a_cox_loss_gives_the_same_model_in_days_as_in_years():
    def cox(risk, time):
        ordered = risk.flatten()[time.argsort(descending=True)]
        return (ordered.logcumsumexp(0) - ordered).mean()

    start, sites = nn.Linear(4, 1), [(torch.randn(ROWS, 4), torch.rand(ROWS)) for _ in range(2)]
    years, days = (
        run(start, [(inputs, time * unit) for inputs, time in sites], loss=cox)[0]
        for unit in (1, 365)
    )
    assert torch.equal(years.weight, days.weight) and not torch.equal(years.weight, start.weight)


def test_a_model_that_takes_labels_and_returns_logits_keeps_the_built_in_loss():
    class Taking(nn.Linear):
        def forward(self, x, labels=None):
            return super().forward(x)

    assert learner_of(Taking(4, 2), signs()).spec.loss == "cross_entropy"


def test_a_language_model_with_lora_trains_privately_on_its_own_loss():
    start, sites = lora(gpt2()), [texts(each_word), texts(each_word)]
    model, summary = run(start, sites, privacy={"epsilon": 8})
    before = start.state_dict()
    moved = [name for name, t in model.state_dict().items() if not torch.equal(t, before[name])]
    assert moved and all("lora_" in name for name in moved)
    assert 0 < summary["epsilon"] <= 8


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        (signs()[:1], {}, "the samples have no target"),
        (signs()[:1], {"loss": "mse"}, "no target for the loss"),
        (signs(), {"loss": "model"}, "the model cannot compute its loss"),
        (signs(), {"step": lambda model, batch: model(batch[0])}, "the step returns no loss"),
        (signs(), {"step": reconstruction, "loss": "mse"}, "not both"),
        (signs(), {"loss": "mse", "ignore_index": 0}, "ignore_index is for cross_entropy"),
        (signs(), {"metric": {"accuracy": by_class}}, "reports 'accuracy' itself"),
    ],
)
def test_what_gives_no_loss_is_refused_with_the_cause(data, settings, cause):
    with pytest.raises(InputError, match=cause):
        run(nn.Linear(4, 2), [data, data], **settings)
