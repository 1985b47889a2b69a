"""Probabilities, thresholds, kept columns, and warnings about unlike inputs."""

import logging

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import dasgd_node
from dasgd_node import InputError
from tests.cli.finished import DOSE, OUTCOMES, TABLE, finished, predicted
from tests.data.sites import patients, write_csv


@pytest.fixture
def run(tmp_path):
    return finished(tmp_path / "run")


@pytest.fixture
def warned(caplog, monkeypatch):
    """The warnings that predicting gives."""
    monkeypatch.setattr(logging.getLogger("dasgd"), "propagate", True)

    def predict(run, inputs):
        caplog.clear()
        dasgd_node.predict(run, inputs)
        return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]

    return predict


def test_every_class_has_its_probability_in_full(run, tmp_path):
    file = write_csv(tmp_path / "new.csv", [{"age": 62, "dose": 1600, "ward": "icu"}])
    logits = dasgd_node.load_model(run)(torch.tensor([[1.0, 0, -1, 0, 1, 0]]))
    expected = logits.double().softmax(1)[0].tolist()
    (row,) = predicted(run, file, "--probabilities")
    (same,) = dasgd_node.predict(run, file, probabilities=True)
    for found in (row, same):
        each = [float(found[f"probability_{name}"]) for name in OUTCOMES]
        assert each == pytest.approx(expected, abs=1e-12)
    assert row["probability"] == f"{max(expected):.4f}"


def test_a_threshold_decides_its_class_and_the_likeliest_other_wins_below_it(run, tmp_path):
    file = write_csv(tmp_path / "new.csv", patients(200, 0))
    rows = predicted(run, file, "--probabilities", "--threshold", "stay=30%")
    for row in rows:
        each = {name: float(row[f"probability_{name}"]) for name in OUTCOMES}
        assert row["prediction"] == ("Stay" if each.pop("Stay") >= 0.3 else max(each, key=each.get))
    answers = dasgd_node.predict(run, file, threshold={"Stay": 0.3})
    assert answers == [row["prediction"] for row in rows] != dasgd_node.predict(run, file)


def test_a_bare_threshold_is_for_the_second_of_two_classes(tmp_path):
    run = finished(tmp_path, classes=["no", "yes"])
    rows = dasgd_node.predict(run, patients(100, 0), probabilities=True, threshold=0.4)
    assert {(r["prediction"], r["probability_yes"] >= 0.4) for r in rows} == {
        ("yes", True),
        ("no", False),
    }


def test_any_form_of_a_table_gets_the_same_answers(run, tmp_path):
    rows = patients(20, 0)
    rows[0] |= {"age": None, "dose": 1.234}
    expected = [row["probability"] for row in dasgd_node.predict(run, rows, probabilities=True)]
    parquet.write_table(table := pa.Table.from_pylist(rows), tmp_path / "new.parquet")
    lines = (f"{row['age'] or ''},{row['dose']},{row['ward']}\n" for row in rows)
    (tmp_path / "bare.csv").write_text("".join(lines))
    numbered = [column | {"name": str(n)} for n, column in enumerate(TABLE["columns"], 1)]
    headless = finished(tmp_path / "bare", TABLE | {"columns": numbered, "header": False})
    forms = (run, table), (run, tmp_path / "new.parquet"), (headless, tmp_path / "bare.csv")
    for model, given in forms:
        found = dasgd_node.predict(model, given, probabilities=True)
        assert [row["probability"] for row in found] == expected


def test_kept_columns_stay_as_typed_and_stay_text(run, tmp_path):
    ids = ["007", "=1+1", 'a,\n"b"', ""]
    rows = [r | {"ID": i, "prediction": "old"} for r, i in zip(patients(4, 0), ids, strict=True)]
    file = write_csv(tmp_path / "new.csv", rows)
    found = predicted(run, file, "--keep", "id", "--keep", "prediction")
    assert list(found[0]) == ["row", "ID", "input_prediction", "prediction", "probability"]
    assert [row["ID"] for row in found] == ["007", "'=1+1", 'a,\n"b"', ""]
    assert [row["ID"] for row in dasgd_node.predict(run, file, keep="ID")] == ids


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (OUTCOMES, {"threshold": 0.2}, "must name one"),
        (OUTCOMES, {"threshold": {"Stya": 0.2}}, "no class 'Stya'"),
        (OUTCOMES, {"threshold": {"Stay": 20}}, "from 0 to 1"),
        (OUTCOMES, {"keep": "id"}, "no column 'id'"),
        (None, {"threshold": 0.2}, "predicts numbers"),
        (None, {"probabilities": True}, "predicts numbers"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(tmp_path, classes, options, message):
    with pytest.raises(InputError, match=message):
        dasgd_node.predict(finished(tmp_path, classes=classes), patients(3, 0), **options)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("ward", lambda ward: f"{ward} wing", "40 of 40 rows"),
        ("dose", lambda dose: dose / 1000, "another unit"),
        ("age", lambda age: age * 12, "another unit"),
        ("dose", lambda dose: None, "no row has a value"),
    ],
)
def test_a_column_unlike_the_training_data_is_named(run, warned, column, change, message):
    (warning,) = warned(run, [row | {column: change(row[column])} for row in patients(40, 0)])
    assert f"column '{column}'" in warning and message in warning


def test_like_rows_and_an_honest_shift_get_no_warning(run, warned):
    older = [row | {"age": row["age"] + 25, "ward": "ICU"} for row in patients(300, 1)]
    for rows in (patients(1, 0), patients(300, 0), older):
        assert warned(run, rows) == []


def test_a_few_small_values_are_enough_where_training_had_none(tmp_path, warned):
    run = finished(tmp_path, {"kind": "table", "columns": [DOSE | {"deviation": 600}]}, [1])
    assert warned(run, [{"dose": 2}]) == []
    assert "another unit" in warned(run, [{"dose": grams} for grams in (1.5, 2, 2.4)])[0]


def test_an_array_in_another_unit_is_named(tmp_path, warned):
    run = finished(tmp_path, {"shape": [2], "mean": [5, 70], "deviation": [1, 10]}, [2])
    samples = np.random.RandomState(0).normal([5, 70], [1, 10], (50, 2))
    assert warned(run, samples) == []
    (warning,) = warned(run, samples * [1, 1000])
    assert "feature 1" in warning
