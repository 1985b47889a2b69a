"""A file as people save it gives the clean file's inputs, or a message that names the cause."""

import re
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dasgd_node.data.cells import Cells
from dasgd_node.data.csv_file import parse_table
from dasgd_node.data.quantities import as_numbers, parse_dates
from dasgd_node.errors import InputError
from tests.data.sites import agreed
from tests.harness import ring

HEADER = "weight,price,city,seen,outcome"
CLEAN = "".join(
    f"{line}\n"
    for line in [HEADER]
    + [
        f"{n - 3}.5,{1000 + 37 * n}.25,{('Zürich', 'New York')[n % 2]},"
        f"2024-03-{n + 1:02},{('yes', 'no', 'no')[n % 3]}"
        for n in range(20)
    ]
)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
DATE = r"(\d{4})-(\d\d)-(\d\d)"


def read(folder, text, **keys):
    (folder / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    data = {"name": "csv", "path": "a.csv", "target": "outcome", **keys}
    return agreed(ring(1, data=data), folder)


def with_line(number, line, text=CLEAN):
    lines = text.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def quoted(text, separator):
    lines = (line.split(",") for line in text.splitlines())
    return "\n".join(separator.join(f'"{cell}"' for cell in line) for line in lines)


SAME = {
    "semicolons and decimal commas": SEMICOLONS,
    "thousands points": re.sub(r";1(\d{3}),", r";1.\1,", SEMICOLONS),
    "thousands spaces": re.sub(r";1(\d{3}),", ";1\u00a0\\1,", SEMICOLONS),
    "thousands commas and currency": re.sub(r",1(\d{3}\.25)", r',"$1,\1"', CLEAN),
    "typographic minus": CLEAN.replace("\n-", "\n\u2212"),
    "accountants' negatives": re.sub(r"\n-([\d.]+)", r"\n(\1)", CLEAN),
    "full stop after a category": CLEAN.replace("New York", "New York.", 1),
    "dashes for units": with_line(2, "-,-,,,-"),
    "Windows": CLEAN.encode("cp1252"),
    "Macintosh": CLEAN.replace("\n", "\r").encode("mac-roman"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "two-digit years": re.sub(DATE, r"\2/\3/24", CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": with_line(4, "", with_line(9, "  ")) + "\n,,,,\n\n",
    "title": "Outcome\nExported by,someone\n\n" + CLEAN,
    "padded title": "Outcome;;;;\n;;;;\n" + SEMICOLONS,
    "separator line": "\ufeffsep=;\r\n" + SEMICOLONS,
    "header case and spaces": CLEAN.replace(HEADER, " Weight ,PRICE,City, seen,Outcome "),
    "all quoted": quoted(CLEAN, ","),
    "spaces before quotes": quoted(CLEAN, ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "saved index": "\n".join(f"{n or ''},{line}" for n, line in enumerate(CLEAN.splitlines())),
    "value case and accents": CLEAN.replace("Zürich", "ZU\u0308RICH", 3).replace("yes", "Yes", 2),
    "day first": re.sub(DATE, r"\3/\2/\1", CLEAN),
    "month first": re.sub(DATE, r"\2/\3/\1", CLEAN),
    "dotted dates": re.sub(DATE, r"\3.\2.\1", CLEAN),
    "month names": re.sub(DATE, r"\3 Mar \1", CLEAN),
    "midnight": re.sub(DATE, r"\1-\2-\3T00:00:00.000Z", CLEAN),
}
REFUSED = {
    r"row 6, column 'price': 'unknown' is not a number": with_line(6, "1,unknown,a,,no"),
    r"row 8, column 'price': 'inf' is infinite": with_line(3, "", with_line(7, "1,inf,a,,no")),
    r"row 2, column 'weight': 'kg'": with_line(2, "kg,,,,no"),
    r"row 5, column 'weight': '2.5'": with_line(5, "2.5;1;a;;no", SEMICOLONS),
    r"row 2, column 'weight': '-3.5 kg' is a number with a unit": CLEAN.replace(".5,", ".5 kg,"),
    r"row 4: 6 fields where the header has 5": with_line(4, "1,5,1000,a,2024-03-01,no"),
    r"row 4: 4 fields": with_line(4, "1,1000,a,no"),
    r"row 7: a value opens with": with_line(7, '1,1000,a,2024-03-01,"no'),
    r"row 22.*totals": CLEAN + "Total,27035,,,\n",
    r"row 3.*'soon' is not a date": with_line(3, "1,1,a,soon,no"),
    r"row 3.*'2024-02-30' is not a date": with_line(3, "1,1,a,2024-02-30,no"),
    r"'01/03/55' has a two-digit year": re.sub(DATE, r"\3/\2/55", CLEAN),
    r"two-digit year first or last": re.sub(DATE, r"24/\2/\3", CLEAN),
    r"row 3, column 'weight': '-2.5' has no % sign": CLEAN.replace(".5,", ".5%,").replace(
        "-2.5%", "-2.5"
    ),
    r"day or the month first": re.sub(DATE, r"01/\2/\1", CLEAN),
    r"'1.000' may mean 1 or 1000": "a;outcome\n" + "1.000;x\n2.500;y\n" * 5,
    r"'1,000' may mean 1000 or 1": "a,outcome\n" + '"1,000",x\n"2,500",y\n' * 5,
    r"row 3.*'NA' may be a class": with_line(3, "1,1,a,,NA"),
    r"both 'a' and 'A'": "x,outcome\n" + "1,a\n2,A\n" * 5,
    r"is not text, Parquet or a workbook": bytes(range(256)) * 4,
    r"two columns are named 'Weight'": CLEAN.replace("price", "Weight"),
    r"no column 'outcome'.*did you mean 'outcomes'": CLEAN.replace("outcome", "outcomes"),
    r"a header but no rows": HEADER + "\n",
    r"is empty": "",
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_saved_another_way_gives_the_same_inputs(tmp_path, form):
    clean, other = read(tmp_path, CLEAN), read(tmp_path, SAME[form])
    assert clean.spec.shape == [5]
    assert other.classes == clean.classes == ["no", "yes"]
    assert all(map(torch.equal, other.everything(), clean.everything()))


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, REFUSED[message])


@pytest.mark.parametrize(("decimal", "mean"), [("point", 1.75), ("comma", 1750)])
def test_the_decimal_key_settles_a_doubt(tmp_path, decimal, mean):
    text = "a;outcome\n" + "1.000;x\n2.500;y\n" * 5
    assert read(tmp_path, text, decimal=decimal).columns["a"]["mean"] == mean


def test_a_doubtful_column_follows_the_others(tmp_path):
    text = "a;b;outcome\n" + "1.000;0,5;x\n2.500;1,5;y\n" * 5
    assert read(tmp_path, text).columns["a"]["mean"] == 1750


def test_a_stray_word_far_down_a_long_column_is_found(tmp_path):
    text = "a,outcome\n" + "1.5,x\n2.5,y\n" * 10_000 + "oops,x\n" + "3,y\n" * 100
    with pytest.raises(InputError, match=r"row 20002, column 'a': 'oops'"):
        read(tmp_path, text)


def test_none_and_na_can_be_classes(tmp_path):
    text = "a,outcome\n" + "1,None\n2,NA\n3,-\n" * 5
    assert read(tmp_path, text, missing=[]).classes == ["-", "NA", "None"]


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from(["", ",", " ", "'"]))
def test_numbers_read_back_under_either_mark_and_any_grouping(cents, grouping):
    values = [cent / 100 for cent in cents]
    written = [f"{value:,.2f}".replace(",", grouping) for value in values]
    swapped = [text.translate(str.maketrans(".,", ",.")) for text in written]
    assert as_numbers(pa.array(written), "point").tolist() == values
    assert as_numbers(pa.array(swapped), "comma").tolist() == values


@given(
    st.lists(st.dates(date(1900, 1, 1), date(2100, 1, 1))),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%B %d, %Y"]),
)
def test_dates_read_back_in_any_spelling(days, spelling):
    days = [*days, date(2024, 1, 31)]
    text = pa.array([day.strftime(spelling) for day in days])
    read = parse_dates(Cells("a.csv", "day", text, np.arange(len(days))))
    assert [date(1970, 1, 1) + timedelta(count) for count in read] == days


@given(
    st.lists(st.text('ab,;"\n é', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=8),
    st.sampled_from([",", ";", "\t", ", "]),
)
def test_quoted_text_reads_back_whatever_it_holds(values, separator):
    lines = [f'1{separator}"{value.replace(chr(34), chr(34) * 2)}"' for value in values]
    table = parse_table("\n".join([f"n{separator}text", *lines]).encode(), "a.csv", ["text"])
    assert table.column("text").text.to_pylist() == values
