"""Hugging Face and timm models by name: training, predicting and exporting."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from PIL import Image

import dasgd_node
from dasgd_node.cli.main import _parser
from dasgd_node.errors import InputError
from dasgd_node.topology.reading import parse_topology
from tests.data.sites import write_csv, write_image
from tests.harness import ROOT, ring, simulated, summary, write_topology
from tests.models import tiny

NEW = ["the plot was lovely", "awful", "so very dull", "quite the cast so good"]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        parsed = _parser().parse_args(list(map(str, arguments)))
        parsed.run(parsed)
        return capsys.readouterr().out

    return run


def train(folder, model, rows=None, epochs=6, privacy="trusted", **data):
    path = tiny.write_jsonl(folder / "rows.jsonl", rows or tiny.reviews(200))
    data = {"name": "text", "path": path} | data
    sections = {"model": model, "data": data, "privacy": privacy, "training": {"epochs": epochs}}
    simulated(ring(2, **sections), folder / "out")
    return folder / "out/n1"


def predicted(command, run, file):
    return list(csv.DictReader(io.StringIO(command("predict", run, file))))


@pytest.mark.parametrize(
    ("family", "lora", "options"),
    [(tiny.bert, None, []), (tiny.bert, 4, []), (tiny.gpt, 4, []), (tiny.gpt, 4, ["--merge"])],
)
def test_an_exported_classifier_answers_as_predict_does(tmp_path, command, family, lora, options):
    run = train(tmp_path, {"name": family(tmp_path / "Base"), "lora": lora}, target="mood")
    assert summary(run)["test_accuracy"] >= 0.75
    adapter = bool(lora and not options)
    if not adapter:
        shutil.rmtree(tmp_path / "Base")
    ours = predicted(command, run, write_csv(tmp_path / "new.csv", [{"Text": t} for t in NEW]))
    assert dasgd_node.predict(run, NEW) == [row["prediction"] for row in ours]
    command("export", run, out := tmp_path / "exported", *options)
    assert (out / "adapter_model.safetensors").exists() == adapter
    assert (out / "model.safetensors").exists() != adapter
    labels = {"config": transformers.AutoConfig.from_pretrained(out / "labels")} if adapter else {}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out, **labels)
    batch = transformers.AutoTokenizer.from_pretrained(out)(NEW, padding=True, return_tensors="pt")
    sure, places = model(**batch).logits.softmax(1).max(1)
    assert [model.config.id2label[n] for n in places.tolist()] == [r["prediction"] for r in ours]
    assert sure.tolist() == pytest.approx([float(row["probability"]) for row in ours], abs=1e-4)


def test_a_language_model_reports_its_own_loss_and_exports_its_adapter(tmp_path, command):
    test = tiny.write_jsonl(tmp_path / "test.jsonl", tested := tiny.reviews(20, seed=1))
    run = train(tmp_path, {"name": tiny.gpt(tmp_path / "base"), "lora": 4}, epochs=3, test=test)
    command("export", run, out := tmp_path / "adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(out)
    rows = [torch.tensor([tiny.ids(f"{row['text']} [END]")]) for row in tested]

    def loss():
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
        return total / sum(row.numel() - 1 for row in rows)

    assert summary(run)["test_loss"] == pytest.approx(tuned := loss(), rel=1e-4)
    with model.disable_adapter():
        assert tuned < loss() - 0.01
    whole = model.generate(input_ids=torch.tensor([tiny.ids("the film")]), max_new_tokens=12)
    follows = " ".join(tiny.WORDS[n] for n in whole[0, 2:] if tiny.WORDS[n] != "[END]")
    prompts = tiny.write_jsonl(tmp_path / "new.jsonl", [{"text": "the film"}])
    assert predicted(command, run, prompts) == [{"row": "1", "prediction": follows}]


def test_numbers_are_regressed_in_their_own_units(tmp_path, command):
    rows = [row | {"price": 900.5 + 200 * (row["mood"] == "liked")} for row in tiny.reviews(200)]
    run = train(tmp_path, tiny.bert(tmp_path / "base"), rows, target="price")
    assert (ours := dasgd_node.predict(run, NEW[:2])) == pytest.approx([1100, 900], abs=50)
    command("export", run, tmp_path / "exported")
    score = transformers.pipeline("text-classification", str(tmp_path / "exported"))
    assert [answer["score"] for answer in score(NEW[:2])] == pytest.approx(ours, rel=1e-5)


def test_adapters_train_on_a_bfloat16_model(tmp_path):
    model = {"name": tiny.bert(tmp_path / "base", torch.bfloat16), "lora": 4}
    run = train(tmp_path, model, target="mood")
    assert dasgd_node.predict(run, NEW[:2]) == ["liked", "disliked"]


@pytest.mark.parametrize("target", ["mood", None])
def test_a_private_run_trains_adapters_within_its_budget(tmp_path, target):
    model = {"name": tiny.gpt(tmp_path / "base"), "lora": 2}
    data = {"target": target, "max_length": 8, "classes": target and list(tiny.MOODS)}
    run = train(tmp_path, model, epochs=1, privacy={"epsilon": 8}, **data)
    assert 0 < summary(run)["epsilon"] <= 8
    base = transformers.AutoModel.from_pretrained(tmp_path / "base")
    tuned = dasgd_node.load_model(run).transformer
    assert torch.equal(tuned.wte.weight, base.wte.weight)
    assert tuned.h[0].attn.c_attn.lora_B["default"].weight.any()


def test_a_timm_model_reads_pictures_its_own_way_before_and_after_export(tmp_path, command):
    for number in range(40):
        colour = ("red", "blue")[number % 2]
        write_image(tmp_path / "pictures" / colour / f"{number}.png", colour)
    data = {"name": "image-folder", "path": str(tmp_path / "pictures")}
    sections = {"model": tiny.resnet(tmp_path / "base"), "data": data, "training": {"epochs": 4}}
    simulated(ring(2, **sections), run := tmp_path / "out")
    shutil.rmtree(tmp_path / "base")
    inputs = json.loads((run / "n0/model.json").read_text())["inputs"]
    assert (inputs["shape"], inputs["mean"]) == ([40, 40, 3], pytest.approx([51, 102, 153]))
    (picture := Image.linear_gradient("L").resize((90, 50)).convert("RGB")).save(tmp_path / "a.png")
    (ours,) = predicted(command, run, tmp_path / "a.png")
    command("export", run, tmp_path / "exported")
    model = timm.create_model(f"local-dir:{tmp_path / 'exported'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    sure, place = model(transform(picture)[None]).softmax(1).max(1)
    assert model.pretrained_cfg["label_names"][place] == ours["prediction"]
    assert sure.item() == pytest.approx(float(ours["probability"]), abs=1e-3)


def test_export_neither_overwrites_nor_takes_other_models(tmp_path, command):
    with pytest.raises(InputError, match="export is for Hugging Face and timm models"):
        command("export", ROOT / "tests/formats/3/finished", tmp_path / "new")
    run = train(tmp_path, tiny.gpt(tmp_path / "base"), epochs=0.1)
    before = (tmp_path / "base/model.safetensors").read_bytes()
    with pytest.raises(InputError, match="never overwrites"):
        command("export", run, tmp_path / "base")
    assert (tmp_path / "base/model.safetensors").read_bytes() == before
    assert not (tmp_path / "new").exists()


def _configure(**changes):
    def change(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "has no model.safe"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "cannot load the model"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], "tokenizer"),
        (lambda f: (f / "adapter_config.json").touch(), "is an adapter"),
        (_configure(model_type="own", auto_map={"AutoConfig": "own.Config"}), "is never run"),
        (_configure(num_hidden_layers=2), "do not fit its config.json"),
    ],
)
def test_a_folder_that_cannot_be_used_is_named(tmp_path, spoil, told):
    spoil(Path(model := tiny.bert(tmp_path / "base")))
    with pytest.raises(InputError, match=told):
        train(tmp_path, model, target="mood")


@pytest.mark.parametrize(
    ("family", "data", "told"),
    [
        (tiny.bert, {}, "is no causal language model"),
        (tiny.gpt, {"max_length": 25}, "takes at most 24 tokens"),
        (tiny.resnet, {}, "is a model for pictures"),
    ],
)
def test_a_model_that_does_not_suit_the_data_is_refused(tmp_path, family, data, told):
    with pytest.raises(InputError, match=told):
        train(tmp_path, family(tmp_path / "base"), **data)


def test_a_missing_extra_or_network_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="the Hub cannot be reached"):
        train(tmp_path, "made-up/model")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match=r"pip install '\.\[huggingface\]'"):
        train(tmp_path, "made-up/model")


@pytest.mark.parametrize(
    ("model", "data", "told"),
    [
        ("gpt2", {}, "OWNER/NAME"),
        ("mlp", {}, "text needs a Hugging Face model"),
        ({"name": "resnet18", "lora": 8}, {}, "`lora` is for a Hugging Face model"),
        ({"name": "a/b", "lora": 0}, {}, "rank"),
        ("a/b", {"text": "x", "target": "X"}, "cannot be the `text`"),
        ("a/b", {"classes": ["x", "y"]}, "without `target` a language model is trained"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(model, data, told):
    with pytest.raises(InputError, match=told):
        parse_topology(ring(2, model=model, data={"name": "text", "path": "a.csv"} | data), ROOT)


def test_a_language_model_takes_no_loss_that_would_teach_it_to_copy():
    sections = {"data": {"name": "text", "path": "a.csv"}, "training": {"loss": "cross_entropy"}}
    with pytest.raises(InputError, match="does not suit this text model"):
        parse_topology(ring(2, model="a/b", **sections), ROOT)


def test_check_loads_no_library_of_models(tmp_path):
    data = {"name": "text", "path": "a.csv"}
    path = write_topology(tmp_path, ring(2, model={"name": "made-up/Model", "lora": 8}, data=data))
    code = (
        f"import sys; from dasgd_node.cli.main import main; assert not main(['check', '{path}']); "
        "assert not {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
