"""ONNX Runtime gives the answers that `predict` does."""

import datetime
import json

import numpy as np
import pytest
import torch
from PIL import Image

import dasgd_node
from dasgd_node import InputError
from dasgd_node.models import onnx_file
from tests.cli.finished import (
    AGE,
    DOSE,
    OUTCOMES,
    PICTURES,
    WARD,
    command,
    finished,
    from_the_manual,
)
from tests.data.sites import patients
from tests.harness import ROOT

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def exported(run, *options):
    command("export", run, file := run / "model.onnx", *options)
    onnx.checker.check_model(file, full_check=True)
    return onnxruntime.InferenceSession(file)


def require_same(session, feed, rows, classes):
    for part in (slice(1), slice(2, 4), slice(None)):
        labels, probabilities = session.run(None, {name: v[part] for name, v in feed.items()})
        assert labels.tolist() == [row["prediction"] for row in rows[part]]
        expected = [[row[f"probability_{name}"] for name in classes] for row in rows[part]]
        np.testing.assert_allclose(probabilities, expected, atol=1e-5)


def test_a_table_with_gaps_dates_and_new_categories_at_a_threshold(tmp_path):
    seen = {"name": "prediction", "kind": "date", "mean": 19000, "deviation": 300}
    smokes = {"name": "smokes", "kind": "category", "categories": ["no", "yes"]}
    columns = [AGE, WARD | {"flags_missing": True}, DOSE, seen, smokes]
    run = finished(tmp_path, {"kind": "table", "columns": columns, "missing": ["-9"]}, [10])
    days, rows = 19000.0 + 5 * np.arange(60), patients(60, 0, ("east", "icu", "day"))
    for row, day in zip(rows, days, strict=True):
        row["prediction"] = str(datetime.date(1970, 1, 1) + datetime.timedelta(day))
        row["smokes"] = ("yes", "N", "TRUE")[int(day) % 3]
    rows[0] |= {"age": None, "ward": ""}
    rows[1] |= {"dose": None, "ward": "ICU"}
    rows[2] |= {"age": -9, "ward": "-9"}
    feed = {name: np.array([row[name] for row in rows], float) for name in ("age", "dose")}
    feed |= {name: np.array([row[name] for row in rows]) for name in ("ward", "smokes")}
    feed["input_prediction"] = days
    session = exported(run, "--threshold", "Stay=0.3")
    expected = dasgd_node.predict(run, rows, probabilities=True, threshold={"Stay": 0.3})
    require_same(session, feed, expected, OUTCOMES)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == OUTCOMES
    assert bytes(ROOT) not in (run / "model.onnx").read_bytes()


def test_a_private_regression_clips_numbers_and_takes_hashed_words(tmp_path):
    bucket = from_the_manual("bucket")
    ward = {"name": "ward", "kind": "category", "buckets": [bucket("icu")], "spare": 4}
    inputs = {"kind": "table", "columns": [DOSE | {"limit": 1}, ward]}
    run, rows = finished(tmp_path, inputs, classes=None, name="mlp"), patients(30, 0)
    for row, word in zip(rows, ["", "Café  Nord.", "2.0", "ICU"], strict=False):
        row["ward"] = word
    feed = {"dose": [row["dose"] for row in rows], "ward": [bucket(row["ward"]) for row in rows]}
    (found,) = exported(run).run(None, feed)
    assert found.tolist() == pytest.approx(dasgd_node.predict(run, rows), abs=1e-6)


def test_pictures_read_as_the_manual_says_and_withheld_names_stay_out(tmp_path):
    classes = ["cat", "unnamed class 7"]
    run = finished(tmp_path, PICTURES, [3, 12, 10], classes, "cnn")
    files = [tmp_path / f"{number}.{('png', 'jpg')[number % 2]}" for number in range(5)]
    for number, file in enumerate(files):
        noise = np.random.RandomState(number).randint(256, size=(70, 90, 3), dtype=np.uint8)
        Image.fromarray(noise).save(file)
    expected = dasgd_node.predict(run, files, probabilities=True)
    (run / "classes.json").write_text('{"unnamed class 7": "ocelot"}')
    session, pixels = exported(run), from_the_manual("pixels")
    require_same(
        session, {"input": np.stack([pixels(session, f) for f in files])}, expected, classes
    )
    assert b"ocelot" not in (run / "model.onnx").read_bytes()


class Noisy(torch.nn.Sequential):
    def forward(self, inputs):
        output = super().forward(inputs)
        return output + torch.rand_like(output)


def test_a_model_that_onnx_cannot_follow_leaves_no_file(tmp_path):
    run, model = finished(tmp_path / "run", None), Noisy(torch.nn.Flatten(), torch.nn.Linear(6, 3))
    card = json.loads((run / "model.json").read_text())
    (run / "model.json").write_text(json.dumps(card | {"name": "given", "shape": None}))
    with pytest.raises(InputError, match="--shape"):
        dasgd_node.export(run, tmp_path / "model.onnx", model=model)
    with pytest.raises(InputError, match="answers otherwise"):
        dasgd_node.export(run, tmp_path / "model.onnx", model=model, shape=[6])
    assert list(tmp_path.iterdir()) == [run]


def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(InputError, match=r"needs onnxscript.*\[onnx\]"):
        dasgd_node.export(finished(tmp_path), tmp_path / "model.onnx")
