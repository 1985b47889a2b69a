"""One person's rows, and copies of one row, count once and are never parted."""

import logging

import numpy as np
import pytest
import torch

from dasgd_node.data.datasets import given_source
from dasgd_node.data.seeds import derive
from dasgd_node.errors import InputError
from dasgd_node.topology.settings import Training
from tests.data.sites import agreed, network, patients, write_csv, write_image
from tests.data.test_tables import CSV, adding, sites
from tests.harness import ring


def visits(people, seed=0, **columns):
    """Six rows for each person, in a row. The dose differs from visit to visit."""
    rows = [row for row in patients(people, seed) for _ in range(6)]
    own = {name: lambda n, make=make: make(n // 6) for name, make in columns.items()}
    return adding(rows, dose=lambda n: 1000 * seed + n + 0.5, **own)


def whole_people(rows, size=6):
    return len(rows) > 0 and set(np.unique(np.array(rows) // size, return_counts=True)[1]) == {size}


def word(number):
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}")


@pytest.mark.parametrize(
    ("name", "make", "keys"),
    [
        ("patient_id", lambda n: n, {}),
        ("Patient", lambda n: n, {}),
        ("pid", lambda n: f"P{n}", {}),
        ("chart", lambda n: f"C-{n:04}", {}),
        ("id", lambda n: n, {"ignore": "id"}),
        ("who", word, {"group": "Who"}),
    ],
)
def test_a_person_is_held_out_whole_and_is_no_input(tmp_path, caplog, name, make, keys):
    caplog.set_level(logging.INFO)
    one = sites(tmp_path, visits(100, **{name: make}), **keys)
    assert one.spec.people == {"n0": 100} and list(one.columns) == ["age", "dose", "ward"]
    assert len(one.held_out()) == 60 and whole_people(one.held_out())
    assert (f"'{name}' is taken to identify a person" in caplog.text) == ("group" not in keys)


@pytest.mark.parametrize(
    ("name", "make", "keys"),
    [
        ("site_id", lambda n: n % 25, {}),
        ("client_id", lambda n: 7, {}),
        ("icd10", lambda n: f"A{100 + n % 40}", {}),
        ("job", lambda n: word(n % 15), {}),
        ("student", lambda n: n % 2, {}),
        ("patient_id", lambda n: n, {"group": "none"}),
    ],
)
def test_a_site_code_or_a_category_is_no_person(tmp_path, name, make, keys):
    assert sites(tmp_path, visits(100, **{name: make}), **keys).spec.people == {"n0": 600}


def test_a_person_comes_before_a_visit_and_a_row_without_one_stands_alone(tmp_path):
    rows = adding(visits(50, patient_id=lambda n: n or "NA"), visit_id=lambda n: n // 2)
    assert sites(tmp_path, rows).spec.people == {"n0": 49 + 6}


def test_what_few_people_hold_is_never_sent_however_many_rows_they_have(tmp_path):
    rows = visits(
        60,
        patient_id=lambda n: n,
        relative=lambda n: f"Secret{word(n)}",
        illness=lambda n: "secret fever" if n < 4 else "flu",
        marker=lambda n: 31_337.5 if n < 4 else "",
    )
    one = sites(tmp_path, rows)
    assert list(one.columns) == ["age", "dose", "illness", "ward"]
    assert "secret" not in one.sent.lower() and "31337" not in one.sent


def test_labels_that_each_belong_to_one_person_are_not_sent_as_classes(tmp_path):
    with pytest.raises(InputError, match="40 different values for 40 people"):
        sites(tmp_path, visits(40, patient_id=lambda n: n, outcome=word))


def test_the_mean_target_of_four_people_is_not_sent(tmp_path):
    rows = visits(4, patient_id=lambda n: n, outcome=lambda n: 31_337.5)
    others = adding(patients(60, 1), patient_id=lambda n: n, outcome=lambda n: n + 0.5)
    both = sites(tmp_path, rows, others)
    assert both.spec.target_mean == [30] and "31337" not in both.sent


def test_copies_of_a_row_are_held_out_together_whatever_their_row_numbers(tmp_path):
    rows = adding([row for row in patients(100, 0) for _ in range(4)], id=lambda n: n)
    assert whole_people(sites(tmp_path, rows).held_out(), 4)


def test_copies_link_the_people_who_hold_them(tmp_path):
    rows = visits(50, patient_id=lambda n: n)
    rows[6] = rows[0] | {"patient_id": 1}
    assert sites(tmp_path, rows).spec.people == {"n0": 49}


def test_rows_that_are_equal_by_chance_are_no_copies(tmp_path):
    flags = np.random.RandomState(0).randint(2, size=(1000, 7))
    rows = [dict(zip([*"abcdef", "outcome"], row, strict=True)) for row in flags]
    assert sites(tmp_path, rows).spec.people == {"n0": 1000}


def test_rows_that_stand_alone_and_runs_that_began_by_rows_keep_their_split(tmp_path):
    seed = derive(Training().seed, 0)
    order = np.random.RandomState(derive(seed, "held out")).permutation(600)
    alone = sites(tmp_path, adding(patients(600, 0), patient_id=lambda n: 600 - n))
    stored = sites(tmp_path, visits(100, patient_id=lambda n: n))
    stored.spec.people = {}
    assert alone.held_out() == stored.held_out() == sorted(order[:60])


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "paper"])
def test_peers_that_split_a_file_get_whole_people(tmp_path, partition):
    write_csv(tmp_path / "all.csv", visits(90, patient_id=lambda n: n))
    three = agreed(ring(3, data=CSV | {"path": "all.csv", "partition": partition}), tmp_path)
    dose = three.columns["dose"]
    shards = [three.everything(n)[0][:, 1] * dose["deviation"] + dose["mean"] for n in range(3)]
    assert all(whole_people(shard.long().tolist()) for shard in shards)
    assert sorted(torch.cat(shards).long().tolist()) == list(range(540))


def test_arrays_name_their_people_and_show_their_copies(tmp_path):
    x, y = np.random.RandomState(0).randn(300, 100), np.arange(300) % 2
    np.savez(tmp_path / "a.npz", x=x, y=y, who=np.arange(300) // 6)
    np.savez(tmp_path / "b.npz", x=x.repeat(6, 0), y=y.repeat(6))
    named = agreed(network(["a.npz"], {"name": "npz", "group": "who"}), tmp_path)
    copies = agreed(network(["b.npz"], {"name": "npz"}), tmp_path)
    assert whole_people(named.held_out()) and whole_people(copies.held_out())
    assert len(given_source((x[:, :3].repeat(6, 0), y.repeat(6))).open({}).linked) == 300
    with pytest.raises(InputError, match=r"no array `who` in .*b\.npz"):
        agreed(network(["b.npz"], {"name": "npz", "group": "who"}), tmp_path)


def test_copies_of_a_picture_are_held_out_together(tmp_path):
    for n in range(80):
        write_image(tmp_path / "all" / str(n // 40) / f"{n:02}.png", (n // 2, 0, 0))
    assert whole_people(agreed(network(["all"], {"name": "image-folder"}), tmp_path).held_out(), 2)


def test_people_in_the_test_data_too_are_warned_of(tmp_path, caplog):
    write_csv(tmp_path / "test.csv", visits(10, 1, patient_id=lambda n: 47 + n))
    sites(tmp_path, visits(50, patient_id=lambda n: n), test="test.csv")
    assert "3 people are in both the training and the test data" in caplog.text


def test_a_group_that_is_absent_or_differs_between_peers_is_refused(tmp_path):
    rows = visits(20, who=word)
    with pytest.raises(InputError, match="no column 'woh'; did you mean 'who'"):
        sites(tmp_path, rows, group="woh")
    document = network([write_csv(tmp_path / "a.csv", rows)] * 2, CSV)
    document["peers"][1]["data"]["group"] = "who"
    with pytest.raises(InputError, match=r"data\.group must be the same everywhere"):
        agreed(document, tmp_path)
