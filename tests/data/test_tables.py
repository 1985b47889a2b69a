"""Peers with different CSV files agree on one meaning, and tell each other little."""

import numpy as np
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import dasgd_node
from dasgd_node.errors import InputError
from tests.data.sites import agreed, network, patients, write_csv
from tests.harness import ring, simulated, summary

CSV = {"name": "csv", "target": "outcome"}
WARDS = ("east", "west", "icu", "day")


def sites(folder, *tables, **keys):
    paths = [write_csv(folder / f"{place}.csv", rows) for place, rows in enumerate(tables)]
    return agreed(network(paths, CSV | keys), folder)


def adding(rows, **columns):
    return [row | {k: make(n) for k, make in columns.items()} for n, row in enumerate(rows)]


def pooled_fit(estimator, rows):
    encode = make_column_transformer((StandardScaler(), [0, 1]), (OneHotEncoder(), [2]))
    return make_pipeline(encode, estimator).fit(inputs_of(rows), [row["outcome"] for row in rows])


def inputs_of(rows):
    return np.array([[row["age"], row["dose"], row["ward"]] for row in rows], object)


@pytest.mark.parametrize(
    ("model", "iterations"),
    [
        ("mlp", 200),
        *(pytest.param(name, None, marks=pytest.mark.long) for name in ("linear", "mlp")),
    ],
)
def test_three_unlike_sites_end_within_a_point_of_scikit_learn(tmp_path, model, iterations):
    reference = {"linear": LogisticRegression(), "mlp": MLPClassifier(random_state=0, max_iter=500)}
    tables = [
        [row for row in patients(900, 0, ("east", "west")) if row["outcome"] != "Transfer"],
        patients(1200, 1, ("west", "icu")),
        patients(400, 2, ("day", "east")),
    ]
    orders = [None, ["outcome", "ward", "dose", "age"], ["dose", "outcome", "age", "ward"]]
    paths = [write_csv(tmp_path / f"{n}.csv", tables[n], orders[n]) for n in range(3)]
    test = patients(6000, 3, WARDS)
    data = CSV | {"test": str(write_csv(tmp_path / "test.csv", test))}
    document = network(paths, data, model=model, training={"iterations": iterations})
    result = simulated(document, tmp_path / "out")
    truth = [row["outcome"] for row in test]
    theirs = pooled_fit(reference[model], [r for rows in tables for r in rows]).score(
        inputs_of(test), truth
    )
    ours = np.mean(
        np.array(dasgd_node.predict(tmp_path / "out/n0", tmp_path / "test.csv")) == truth
    )
    print(f"{model}: {ours:.2%}, scikit-learn {theirs:.2%}")
    assert ours > theirs - 0.01
    assert result["test_accuracy"] == pytest.approx(ours, abs=1e-3)
    own = [summary(tmp_path / "out" / f"n{n}")["local_test_accuracy"] for n in range(3)]
    assert len(set(own)) > 1 and np.mean(own) == pytest.approx(result["test_accuracy"])


def test_a_regression_answers_in_the_units_of_its_target(tmp_path):
    def priced(rows):
        return [
            r | {"outcome": 1e5 + 900 * r["age"] + 5e3 * len(r["ward"]) + r["dose"]} for r in rows
        ]

    tables, test = [priced(patients(300, seed)) for seed in range(3)], priced(patients(50, 9))
    paths = [write_csv(tmp_path / f"{n}.csv", rows) for n, rows in enumerate(tables)]
    simulated(network(paths, CSV, training={"epochs": 20}), tmp_path / "out")
    theirs = pooled_fit(LinearRegression(), tables[0]).predict(inputs_of(test))
    assert dasgd_node.predict(tmp_path / "out", test) == pytest.approx(theirs, rel=2e-3)


def test_a_row_means_the_same_at_sites_that_lack_a_class_or_a_category(tmp_path):
    row = {"age": 40, "dose": 1500.5, "ward": "west", "outcome": "Stay"}
    first = [row, *(r for r in patients(90, 0, ("west", "icu")) if r["outcome"] != "Home")]
    second = [dict(reversed(r.items())) for r in [row, *patients(60, 1, ("east", "west"))]]
    both = sites(tmp_path, first, second)
    assert both.classes == ["Home", "Stay", "Transfer"]
    ages, doses = (np.array([r[name] for r in first + second]) for name in ("age", "dose"))
    scaled = [(values[0] - values.mean()) / values.std() for values in (ages, doses)]
    for peer in (0, 1):
        inputs, targets = both.everything(peer)
        assert inputs[0].tolist() == pytest.approx([*scaled, 0, 0, 1])
        assert targets[0] == 1


def test_a_missing_value_counts_as_the_mean_and_sets_a_flag(tmp_path):
    rows = patients(60, 0)
    rows[0] |= {"age": "", "ward": "N/A"}
    rows[1] |= {"outcome": ""}
    inputs, _ = sites(tmp_path, rows, patients(60, 1)).everything()
    assert len(inputs) == 59
    assert inputs[0, [0, 1, 3, 4, 5, 6]].tolist() == [0, 1, 0, 0, 0, 1]
    assert not inputs[1:, [1, 6]].any()


def test_identifiers_free_text_rare_values_and_extremes_are_never_sent(tmp_path):
    rows = adding(
        patients(200, 0),
        PatientID=lambda n: 70_000 + n,
        chart=lambda n: f"SECRET{n // 10:04}",
        contact=lambda n: f"secret{n}@example.org",
        story=lambda n: f"secret story number {n} about a long night on the ward",
        surname=lambda n: ("Secretson", "Secretova", "McSecret")[n % 3],
        job=lambda n: "secret agent" if n < 4 else "nurse",
        rare=lambda n: 987_654.25 if n == 0 else "",
    )
    rows[0]["dose"] = 31_337.75
    both = sites(tmp_path, rows, rows[:150])
    assert list(both.columns) == ["age", "dose", "job", "ward"]
    assert both.columns["job"]["categories"] == ["nurse"]
    for private in ("secret", "987654", "31337.75", "70099.5"):
        assert private not in both.sent.lower()


def test_quantities_and_flags_are_kept_whatever_their_names(tmp_path):
    rows = adding(patients(60, 0), email=float, phone=lambda n: n % 2, index=lambda n: n + 0.5)
    assert {"email", "phone", "index"} < sites(tmp_path, rows).columns.keys()


def test_weights_from_an_earlier_run_keep_its_scaling_and_classes(tmp_path):
    first = network([write_csv(tmp_path / "a.csv", patients(600, 0))], CSV, training={"epochs": 5})
    simulated(first, tmp_path / "first")
    older = [row for row in patients(600, 1, ("icu", "west")) if row["outcome"] != "Home"]
    model = {"name": "linear", "weights": str(tmp_path / "first/n0/model.safetensors")}
    second = network([write_csv(tmp_path / "b.csv", older)], CSV, model=model)
    simulated(second | {"training": {"iterations": 1}}, tmp_path / "second")
    before, after = (
        dasgd_node.predict(tmp_path / run, patients(50, 2)) for run in ("first", "second")
    )
    assert before == after and len(set(after)) == 3


def test_an_identifier_is_not_sent_as_classes(tmp_path):
    with pytest.raises(InputError, match="like an identifier or free text"):
        sites(tmp_path, adding(patients(50, 0), outcome=lambda n: f"case {n}"))


@pytest.mark.parametrize(
    ("first", "second", "task", "classes"),
    [
        (lambda n: n % 2, lambda n: f"{n % 3}.0", None, ["0", "1", "2.0"]),
        (lambda n: n % 2, lambda n: n / 8, None, None),
        (lambda n: n % 2, lambda n: n, None, None),
        (lambda n: n % 2, lambda n: n % 3, "regression", None),
        (lambda n: 10, lambda n: (9, "other")[n % 2], "classification", ["9", "10", "other"]),
    ],
)
def test_the_task_is_decided_for_the_whole_network(tmp_path, first, second, task, classes):
    tables = [adding(patients(60, n), outcome=make) for n, make in enumerate((first, second))]
    both = sites(tmp_path, *tables, task=task)
    assert both.classes == classes
    assert both.spec.loss == ("cross_entropy" if classes else "mse")


@pytest.mark.parametrize("partition", [None, "dirichlet", "by-class", "paper"])
def test_peers_that_hold_the_same_file_split_it(tmp_path, partition):
    write_csv(tmp_path / "all.csv", adding(patients(300, 0), dose=lambda n: n + 0.5))
    write_csv(tmp_path / "test.csv", patients(30, 1))
    data = CSV | {"path": "all.csv", "test": "test.csv", "partition": partition}
    three = agreed(ring(3, data=data), tmp_path)
    doses = torch.cat([three.everything(peer)[0][:, 1] for peer in range(3)])
    assert len(doses) == len(doses.unique()) == 300
    assert [len(data.test) for data in three.data] == [10, 10, 10]
    if partition == "by-class":
        assert [three.everything(n)[1].unique().tolist() for n in range(3)] == [[0], [1], [2]]


def test_only_equal_content_is_split_whatever_its_path(tmp_path):
    shared = patients(100, 0)
    three = sites(tmp_path, shared, patients(70, 1), shared)
    assert list(three.spec.samples.values()) == [50, 70, 50]


def test_keys_choose_which_columns_count_and_how(tmp_path):
    rows = adding(patients(60, 0), floor=lambda n: ("1", "2", "3+")[n % 3])
    one = sites(tmp_path, rows, categorical="Floor", ignore=["age", "DOSE"])
    assert {name: c["categories"] for name, c in one.columns.items()} == {
        "floor": ["1", "2", "3+"],
        "ward": ["east", "icu", "west"],
    }


def test_a_column_that_few_sites_have_is_left_out(tmp_path, caplog):
    three = sites(tmp_path, adding(patients(60, 0), extra=float), patients(60, 1), patients(60, 2))
    assert "extra" not in three.columns
    assert "'extra' (only at n0)" in caplog.text


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"age": lambda n: "old"}, {}, "'age' holds numbers at n0 and words at n1"),
        ({"height": float}, {}, "'height' is missing at n0"),
        ({"outcome": lambda n: n % 2}, {}, "words at n0 and numbers at n1"),
        ({}, {"ignore": "dosage"}, "no peer has the column 'dosage'.*did you mean 'dose'"),
        ({}, {"test": "1.csv"}, "test data of n0 is what n1 trains on"),
    ],
)
def test_sites_that_cannot_agree_say_why(tmp_path, change, keys, message):
    with pytest.raises(InputError, match=message):
        sites(tmp_path, patients(60, 0), adding(patients(60, 1), **change), **keys)


def test_a_peer_cannot_choose_a_task_of_its_own(tmp_path):
    document = network([write_csv(tmp_path / "a.csv", patients(60, 0))] * 2, CSV)
    document["peers"][1]["data"]["task"] = "classification"
    with pytest.raises(InputError, match=r"data\.task must be the same everywhere"):
        agreed(document, tmp_path)
