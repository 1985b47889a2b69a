"""Columns are judged by their values, and one cell cannot spoil a column."""

import numpy as np
import pytest

from dasgd_node.data.moments import WILD_LIMIT, wild_cells
from dasgd_node.errors import InputError
from tests.data.sites import patients
from tests.data.test_people import word
from tests.data.test_tables import adding, sites

DRAWS = np.random.RandomState(0).randint(10**8, size=240)
ANSWERS = ("I walk there on most days of the week", "I have not been there at all")
COLUMNS = {
    "visit_type_id": (lambda n: 1 + DRAWS[n] % 6, "category"),
    "park_use": (lambda n: ANSWERS[n % 2], "category"),
    "fault_code": (lambda n: ("412.5", "845", "733", "K12", "311")[n % 5], "category"),
    "children": (lambda n: ("0", "1", "2", "3+")[n % 4], "category"),
    "doors": (lambda n: ("2", "3", "4", "5more")[n % 4], "category"),
    "icd10": (lambda n: f"A{100 + n % 30}", "category"),
    "name": (lambda n: ("beech", "oak", "ash")[n % 3], "category"),
    "patient_nbr": (lambda n: DRAWS[n], None),
    "reference": (lambda n: DRAWS[n], None),
    "rownames": (lambda n: 1 + 3 * n + DRAWS[n] % 3, None),
    "voucher": (lambda n: f"{'ZQ ' * (n % 4 == 0)}{DRAWS[n] % 10**5}", None),
    "row": (lambda n: 1000 + n * n, None),
    "who": (word, None),
    "price": (lambda n: int(1.02**n * 50_000) + DRAWS[n] % 7, "number"),
    "income": (lambda n: 20_000 + DRAWS[n] % 90_000, "number"),
    "year": (lambda n: 1800 + n, "number"),
    "day": (lambda n: 20240101 + n % 28, "number"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_is_what_its_values_show(tmp_path, name):
    make, kind = COLUMNS[name]
    columns = sites(tmp_path, adding(patients(240, 0), **{name: make})).columns
    assert columns.get(name, {}).get("kind") == kind


def test_a_word_that_recurs_among_many_numbers_is_no_category(tmp_path):
    rows = adding(patients(240, 0), height=lambda n: "unknown" if n % 9 == 0 else 140 + n % 60)
    with pytest.raises(InputError, match=r"'unknown' is not a number.*26 more.*data\.missing"):
        sites(tmp_path, rows)


def test_accept_takes_in_a_number_that_looks_like_an_identifier(tmp_path):
    rows = adding(patients(240, 0), day=lambda n: n)
    assert sites(tmp_path, rows, accept="Day").columns["day"]["mean"] == 119.5


def test_only_listed_columns_are_read_or_told_of(tmp_path):
    rows = adding(patients(60, 0), secret=lambda n: "oops" if n == 3 else n / 7)
    one = sites(tmp_path, rows, columns=["Age", "ward"])
    assert list(one.columns) == ["age", "ward"]
    assert "secret" not in one.sent and "dose" not in one.sent
    with pytest.raises(InputError, match=r"no peer has the column 'wards'.*did you mean 'ward'"):
        sites(tmp_path, rows, columns=["age", "wards"])


@pytest.mark.parametrize("wild", [1e12, -999_999])
def test_a_wild_input_is_named_and_leaves_the_scale_alone(tmp_path, caplog, wild):
    rows, others = patients(200, 0), patients(200, 1)
    clean = sites(tmp_path, rows, others).columns["dose"]
    rows[5]["dose"] = wild
    both = sites(tmp_path, rows, others)
    for key in ("mean", "deviation"):
        assert both.columns["dose"][key] == pytest.approx(clean[key], rel=0.01)
    assert both.everything()[0][5, 1].abs() == WILD_LIMIT and clean["limit"] is None
    assert "row 7, column 'dose'" in caplog.text


def test_a_wild_target_is_refused_with_its_row(tmp_path):
    rows = adding(patients(200, 0), outcome=lambda n: 1e12 if n == 5 else n / 3)
    with pytest.raises(InputError, match=r"row 7, column 'outcome'.*data\.accept"):
        sites(tmp_path, rows)
    assert sites(tmp_path, rows, accept="outcome").spec.target_scale > 1e10


def test_long_tails_and_rare_values_are_not_wild_but_a_recurring_code_is():
    random = np.random.RandomState(0)
    amounts = random.lognormal(8, 1, 2000) * (random.rand(2000) < 0.02)
    flags = (random.rand(2000) < 0.002).astype(float)
    for values in (amounts, flags, random.lognormal(0, 1, 2000), random.standard_t(4, 2000)):
        assert not wild_cells(values).any()
    flags[:100] = -999
    assert wild_cells(flags).tolist() == (flags == -999).tolist()
