"""Applying a finished run."""

import csv
import io
import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

import dasgd_node
from dasgd_node.cli.main import _parser
from tests.data.sites import patients, write_csv
from tests.harness import ROOT, dasgd, ring, simulated

LABELS = {"Home": "007", "Stay": "Café, late", "Transfer": "=1+1"}


@pytest.fixture
def predict(capsys):
    def run(*arguments):
        capsys.readouterr()
        parsed = _parser().parse_args(["predict", *map(str, arguments)])
        parsed.run(parsed)
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    rows = [row | {"outcome": LABELS[row["outcome"]]} for row in patients(600, 0)]
    rows[0] |= {"age": "", "ward": ""}
    data = {"name": "csv", "path": str(write_csv(folder / "all.csv", rows)), "target": "outcome"}
    simulated(ring(2, model="mlp", data=data, training={"epochs": 5}), folder / "out")
    (folder / "all.csv").unlink()
    return folder / "out/n1"


def test_rows_come_back_in_order_with_their_labels_as_text(run, predict, tmp_path):
    new = "New cases\nWARD;Dose;Age;Bed\nicu;1200,5;80;1\n\neast;2900,5;25;2\nwest;2000;53;3\n"
    (tmp_path / "new.csv").write_text(new)
    rows = predict(run, tmp_path / "new.csv")
    assert [(row["row"], row["prediction"]) for row in rows] == [
        ("3", "'=1+1"),
        ("5", "007"),
        ("6", "Café, late"),
    ]
    assert all(0.5 < float(row["probability"]) <= 1 for row in rows)
    assert dasgd_node.predict(run, tmp_path / "new.csv") == ["=1+1", "007", "Café, late"]


def test_unseen_categories_and_empty_cells_still_get_an_answer(run):
    rows = [
        {"age": 20, "dose": 3000, "ward": "roof"},
        {"age": None, "dose": None, "ward": None},
        {"age": 95, "dose": float("nan"), "ward": "icu"},
    ]
    first, second, third = dasgd_node.predict(run, rows)
    assert (first, third) == ("007", "=1+1") and second in LABELS.values()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "age,ward\n1,icu\n", "has no column 'dose'"),
        ("a.csv", "age,dose,ward\nold,1,icu\n", "row 2, column 'age': 'old' is not a number"),
        ("a.png", "", "trained on CSV rows"),
    ],
)
def test_input_that_does_not_fit_is_refused(run, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(dasgd_node.InputError, match=message):
        dasgd_node.predict(run, tmp_path / name)


def test_a_folder_from_a_later_release_or_an_unfinished_run_is_refused(run, tmp_path):
    with pytest.raises(dasgd_node.InputError, match="a run that has finished"):
        dasgd_node.load_model(tmp_path)
    card = shutil.copytree(run, tmp_path / "n1") / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format": 99}))
    with pytest.raises(dasgd_node.InputError, match="has format 99"):
        dasgd_node.load_model(card.parent)


def test_the_manuals_plain_pytorch_gives_the_same_answers(run):
    manual = (ROOT / "docs/models.md").read_text()
    code = re.search(r"## Without this package.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    assert "dasgd" not in code
    exec(code.replace("runs/first/north", str(run)), names := {})
    rows = patients(40, 5, ("east", "icu", "day"))
    rows[0] |= {"age": None, "ward": None}
    assert list(map(names["classify"], rows)) == dasgd_node.predict(run, rows)


def test_a_built_in_set_predicts_image_files_arrays_and_rows_of_pixels(predict, tmp_path):
    simulated(ring(2, training={"epochs": 3}), tmp_path / "out")
    images = load_digits().images[:10]
    (tmp_path / "new").mkdir()
    for digit, pixels in enumerate(images):
        picture = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        picture.resize((32, 32), Image.Resampling.NEAREST).save(tmp_path / f"new/{digit}.png")
    np.save(tmp_path / "new.npy", images)
    write_csv(tmp_path / "new.csv", [{f"p{n}": v for n, v in enumerate(i.flat)} for i in images])
    for name in ("new", "new.npy", "new.csv"):
        rows = predict(tmp_path / "out/n0", tmp_path / name)
        assert sum(row["prediction"] == str(digit) for digit, row in enumerate(rows)) >= 8


def test_a_factory_model_predicts_from_a_copied_folder_without_its_project(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "layers.py").write_text("from torch.nn import Linear as Dense\n")
    (project / "net.py").write_text(
        "from layers import Dense\n\ndef build(shape, outputs): return Dense(*shape, outputs)\n"
    )
    write_csv(project / "all.csv", patients(300, 0))
    data = {"name": "csv", "path": "all.csv", "target": "outcome"}
    document = ring(2, model={"factory": "net:build"}, data=data, training={"epochs": 5})
    simulated(document, project / "out", folder=project)
    expected = dasgd_node.predict(
        project / "out/n0", write_csv(tmp_path / "new.csv", patients(20, 1))
    )
    shutil.copytree(project / "out/n0", tmp_path / "elsewhere")
    shutil.rmtree(project)
    printed = dasgd("predict", "elsewhere", "new.csv", cwd=tmp_path).stdout
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(printed))] == expected
    assert len(set(expected)) == 3


def test_loading_a_run_uses_its_own_code_and_leaves_the_programs_modules_alone(tmp_path):
    source = "import torch\nbuild = lambda: torch.nn.Sequential(torch.nn.Flatten(), {})\n"
    for name, last in (("a", "torch.nn.Linear(64, 10)"), ("b", "torch.nn.Linear(64, 12)")):
        (folder := tmp_path / name).mkdir()
        (folder / "design.py").write_text(source.format(last))
        document = ring(1, model={"factory": "design:build"}, training={"iterations": 1})
        simulated(document, folder / "out", folder=folder)
    module, path = sys.modules["design"], list(sys.path)
    widths = [dasgd_node.load_model(tmp_path / name / "out")[1].out_features for name in "ab"]
    assert widths == [10, 12]
    assert sys.modules["design"] is module and sys.path == path


@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_a_model_from_python_predicts_once_it_is_named(predict, tmp_path, monkeypatch, loss):
    x = torch.randn(300, 1, generator=torch.Generator().manual_seed(0))
    y = 3 * x + 10 if loss == "mse" else (x > 0).float()
    dasgd_node.simulate(torch.nn.Linear(1, 1), [(x, y)], loss=loss, epochs=20, out=tmp_path / "out")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "line.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(1, 1)\n")
    np.save("new.npy", [[2], [-1]])
    with pytest.raises(dasgd_node.InputError, match="--model module:function"):
        predict("out/n0", "new.npy")
    (tmp_path / "bare.csv").write_text("2\n-1\n")
    with pytest.raises(dasgd_node.InputError, match="needs a header row"):
        predict("out/n0", "bare.csv", "--model", "line:build")
    rows = predict("out/n0", "new.npy", "--model", "line:build")
    expected = [16, 7] if loss == "mse" else [1, 0]
    assert [float(row["prediction"]) for row in rows] == pytest.approx(expected, abs=0.1)
