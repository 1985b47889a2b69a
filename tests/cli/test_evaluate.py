"""Scoring a finished model at an outside site."""

import json

import numpy as np
import pytest
from sklearn import metrics

import dasgd_node
from dasgd_node import InputError
from tests.cli.finished import OUTCOMES, PICTURES, command, finished
from tests.data.sites import patients, write_csv, write_image


def binary(count):
    return [r | {"outcome": "no" if r["outcome"] == "Home" else "yes"} for r in patients(count, 0)]


@pytest.mark.parametrize("threshold", [None, 0.4])
def test_a_tables_scores_are_scikit_learns_on_the_predictions(tmp_path, threshold):
    run, rows = finished(tmp_path, classes=["no", "yes"]), binary(300)
    unlabelled = rows[0] | {"outcome": ""}
    file = write_csv(tmp_path / "outside.csv", [unlabelled, *rows])
    options = ["--threshold", threshold] if threshold else []
    scores = json.loads(command("evaluate", run, file, "--json", *options))
    assert scores == dasgd_node.evaluate(run, file, threshold=threshold)
    answers = dasgd_node.predict(run, rows, probabilities=True, threshold=threshold)
    truth, risks = [r["outcome"] for r in rows], [a["probability_yes"] for a in answers]
    confusion = metrics.confusion_matrix(truth, [a["prediction"] for a in answers])
    assert (scores["test_samples"], scores["confusion"]) == (300, confusion.tolist())
    assert scores["test_accuracy"] == pytest.approx(confusion.trace() / 300)
    assert scores["test_auroc"] == pytest.approx(metrics.roc_auc_score(truth, risks))
    assert f"AUROC {scores['test_auroc']:.3f} (" in command("evaluate", run, file, *options)


def test_a_regression_is_scored_in_the_targets_units(tmp_path):
    run = finished(tmp_path, classes=None)
    rows = [row | {"days": row["age"] / 7} for row in patients(50, 0)]
    truth, answers = [row["days"] for row in rows], dasgd_node.predict(run, rows)
    scores = dasgd_node.evaluate(run, rows, target="days")
    assert scores["test_mae"] == pytest.approx(metrics.mean_absolute_error(truth, answers))
    assert scores["test_r2"] == pytest.approx(metrics.r2_score(truth, answers))


def test_a_site_with_one_class_has_no_auroc(tmp_path):
    run = finished(tmp_path, classes=["no", "yes"])
    scores = dasgd_node.evaluate(run, [row | {"outcome": "YES"} for row in patients(30, 0)])
    assert "test_auroc" not in scores and sum(scores["confusion"][1]) == 30


def test_an_older_model_takes_the_only_spare_column_and_otherwise_asks(tmp_path):
    run, rows = finished(tmp_path, target=None), patients(20, 0)
    assert dasgd_node.evaluate(run, rows) == dasgd_node.evaluate(run, rows, target="outcome")
    with pytest.raises(InputError, match=r"--target.*'outcome', 'id'"):
        dasgd_node.evaluate(run, [row | {"id": 1} for row in rows])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outcome": "Died"}, "row 2, column 'outcome': 'Died' is none of the model's classes"),
        ({"outcome": ""}, "'outcome' is empty"),
        ({"result": "Home"}, "has no column 'outcome'; name it with --target"),
    ],
)
def test_labels_that_cannot_be_scored_are_refused(tmp_path, change, message):
    file = write_csv(tmp_path / "a.csv", [{"age": 50, "dose": 2000, "ward": "icu"} | change])
    with pytest.raises(InputError, match=message):
        dasgd_node.evaluate(finished(tmp_path), file)


def test_pictures_are_labelled_by_their_folders(tmp_path):
    run = finished(tmp_path / "run", PICTURES, [3, 12, 10])
    write_image(tmp_path / "site/train/Home/0.png", "red")
    labels, colours = ["Stay", "Stay", "Transfer"], ["red", "green", "white"]
    files = [
        write_image(tmp_path / "site/test" / label / f"{colour}.png", colour)
        for label, colour in zip(labels, colours, strict=True)
    ]
    expected = metrics.confusion_matrix(labels, dasgd_node.predict(run, files), labels=OUTCOMES)
    assert dasgd_node.evaluate(run, tmp_path / "site")["confusion"] == expected.tolist()
    write_image(tmp_path / "site/test/Other/0.png", "red")
    with pytest.raises(InputError, match=r"0\.png: its label 'Other' is none"):
        dasgd_node.evaluate(run, tmp_path / "site")


def test_arrays_score_alike_in_any_form(tmp_path):
    run = finished(tmp_path, {"shape": [2]}, [2], ["0", "1", "2"], target=None)
    x, y = np.random.RandomState(0).randn(40, 2).astype(np.float32), np.arange(40) % 3
    scores = dasgd_node.evaluate(run, (x, y))
    right = np.array(dasgd_node.predict(run, x), int) == y
    assert scores["test_accuracy"] == pytest.approx(right.mean())
    np.savez(tmp_path / "floats.npz", x=x, y=y[:, None].astype(float))
    np.savez(tmp_path / "parts.npz", x_train=x[:5], y_train=y[:5], x_test=x, y_test=np.eye(3)[y])
    rows = [{"a": a, "label": label, "b": b} for (a, b), label in zip(x, y, strict=True)]
    write_csv(tmp_path / "rows.csv", rows)
    for name in ("floats.npz", "parts.npz", "rows.csv"):
        assert dasgd_node.evaluate(run, tmp_path / name)["confusion"] == scores["confusion"]
    np.save(tmp_path / "bare.npy", x)
    with pytest.raises(InputError, match="no array `y`"):
        dasgd_node.evaluate(run, tmp_path / "bare.npy")
    with pytest.raises(InputError, match="40 samples, but targets"):
        dasgd_node.evaluate(run, (x, y[1:]))


def test_texts_are_scored_by_their_target_column(tmp_path):
    pytest.importorskip("transformers")
    from tests.harness import ring, simulated
    from tests.models import tiny

    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows := tiny.reviews(40))
    data = {"name": "text", "path": file, "target": "mood"}
    sections = {"model": tiny.bert(tmp_path / "base"), "data": data, "training": {"iterations": 1}}
    simulated(ring(1, **sections), run := tmp_path / "out")
    expected = metrics.confusion_matrix([r["mood"] for r in rows], dasgd_node.predict(run, rows))
    assert dasgd_node.evaluate(run, file)["confusion"] == expected.tolist()
    with pytest.raises(InputError, match="needs its tokenizer"):
        dasgd_node.export(run, tmp_path / "model.onnx")
