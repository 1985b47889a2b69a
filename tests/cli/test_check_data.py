"""`dasgd check --data` shows how a file is read and what leaves, with no other peer."""

from argparse import Namespace

import pytest

from dasgd_node.cli.commands import check
from dasgd_node.errors import InputError
from tests.data.sites import network, patients, write_csv
from tests.data.test_tables import CSV, adding
from tests.harness import write_topology

ROWS = adding(patients(300, 0), patient_id=lambda n: 5000 + n // 2, note=lambda n: f"note {n}")


@pytest.fixture
def checked(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path / "state"))

    def run(rows, **sections):
        paths = [write_csv(tmp_path / "here.csv", rows), "elsewhere.csv"]
        path = write_topology(tmp_path, network(paths, CSV, **sections))
        check.run(Namespace(topology=path, data=True, connect=False, id="n0", link=None))
        assert not state.exists()
        return capsys.readouterr().out.split("What would leave n0 before training")

    return run


def test_each_column_and_all_that_leaves_are_shown(checked):
    reading, leaving = checked(ROWS)
    for line in (
        "CSV with commas",
        "ward category: east, icu, west",
        "outcome the target, with 3 different words",
        "patient_id no input: it identifies 150 people",
        "note left out: an identifier or free text",
        f"age number from {min(row['age'] for row in ROWS)} to",
    ):
        assert line in " ".join(reading.split())
    mean = sum(row["age"] for row in ROWS) / len(ROWS)
    for part in ('["east", "icu", "west"]', '"Transfer"', f'"mean": [{mean}]', "digests"):
        assert part in leaving
    assert "note 1" not in leaving


def test_under_privacy_no_word_or_mean_is_shown_as_leaving(checked):
    _, leaving = checked(ROWS, privacy={"epsilon": 3})
    assert '"kind": "category"' in leaving and "masked and with noise" in leaving
    assert not any(part in leaving for part in ("east", '"mean": [5', "digests"))


def test_one_class_at_a_site_is_no_fault_but_a_bad_cell_is(checked):
    _, leaving = checked([row for row in ROWS if row["outcome"] == "Home"])
    assert '["Home"]' in leaving and '"east"' in leaving and "taken alone" in leaving
    with pytest.raises(InputError, match="row 2, column 'age': 'old'"):
        checked([ROWS[0] | {"age": "old"}, *ROWS[1:]])
