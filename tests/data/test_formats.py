"""One table gives the same inputs in every format, and one message tells all that is wrong."""

import bz2
import gzip
import io
import lzma
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch

import dasgd_node
from dasgd_node.data import csv_file, typed_tables
from dasgd_node.errors import InputError
from dasgd_node.topology.reading import load_topology
from tests.data.sites import patients
from tests.data.test_csv_forms import CLEAN, HEADER, SEMICOLONS, read, with_line


def frame():
    return pd.read_csv(io.StringIO(CLEAN), parse_dates=["seen"])


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Visits")
    for row in (["Visits in March"], [], HEADER.split(","), *frame().itertuples(index=False)):
        sheet.append(list(row))
    book.save(content := io.BytesIO())
    return content.getvalue()


FORMATS = {
    "gzip": lambda: gzip.compress(CLEAN.encode()),
    "bzip2": lambda: bz2.compress(CLEAN.encode()),
    "xz": lambda: lzma.compress(SEMICOLONS.encode("cp1252")),
    "zstd": lambda: pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": lambda: zipped(table=CLEAN),
    "parquet": lambda: frame().astype({"city": "category"}).set_axis([7, 3] * 10).to_parquet(),
    "xlsx": workbook,
    "json lines": lambda: frame().to_json(orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_inputs(tmp_path, name):
    clean, other = read(tmp_path, CLEAN), read(tmp_path, FORMATS[name]())
    assert other.columns == clean.columns
    assert all(map(torch.equal, other.everything(), clean.everything()))


def test_the_decimal_key_leaves_a_formats_own_numbers_alone(tmp_path):
    rows = pd.DataFrame(
        {"a": [1.125, 2.125] * 5, "b": ["1,125", "2,125"] * 5, "outcome": [0, 1] * 5}
    )
    columns = read(tmp_path, rows.to_parquet(), decimal="comma").columns
    assert columns["a"]["mean"] == columns["b"]["mean"] == 1.625


@pytest.mark.parametrize("name", ["gzip", "xz", "zip", "parquet", "xlsx"])
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    with pytest.raises(InputError, match=r"a\.csv cannot be (unpacked|read as)"):
        read(tmp_path, FORMATS[name]()[:-30])


@pytest.mark.parametrize(
    ("module", "limit", "name", "message"),
    [
        (csv_file, "MAX_BYTES", "gzip", "unpacks to over"),
        (typed_tables, "MAX_WORKBOOK_BYTES", "xlsx", "unpacks to over"),
        (typed_tables, "MAX_SHEET_CELLS", "xlsx", "spans over 50 cells"),
        (typed_tables, "MAX_PARQUET_CELLS", "parquet", "has over 50 cells"),
    ],
)
def test_what_is_too_large_is_refused(tmp_path, monkeypatch, module, limit, name, message):
    monkeypatch.setattr(module, limit, 50 if "CELLS" in limit else 500)
    with pytest.raises(InputError, match=message):
        read(tmp_path, FORMATS[name]())


def test_an_archive_of_several_files_is_refused(tmp_path):
    with pytest.raises(InputError, match="nor an archive of one file"):
        read(tmp_path, zipped(one=CLEAN, two=CLEAN))


@pytest.mark.parametrize(
    ("encoding", "name", "words", "keys"),
    [
        ("cp1252", "région", ["Côte", "Forêt"], {}),
        ("cp1251", "город", ["Казань", "Москва"], {}),
        ("cp932", "都市", ["大阪", "東京"], {}),
        ("cp850", "año", ["León", "Málaga"], {"encoding": "cp850"}),
    ],
)
def test_a_code_page_is_found_or_given(tmp_path, encoding, caplog, name, words, keys):
    text = f"{name},outcome\n" + f"{words[0]},yes\n{words[1]},no\n" * 20
    assert read(tmp_path, text.encode(encoding), **keys).columns[name]["categories"] == words
    assert (f"if '{name}' is misspelt" in caplog.text) == (not keys)


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("target", ["1", "outcome"])
def test_a_file_without_a_header_says_so_and_is_read_by_position(tmp_path, separator, target):
    text = "".join(f"{n}.5;{n % 7}.25;{int(n > 20)}\n" for n in range(40))
    text = text.replace(".", ",") if separator == ";" else text.replace(";", ",")
    with pytest.raises(InputError, match=r"has no header row.*`header: false`.*`target: 3`"):
        read(tmp_path, text, target=target)
    one = read(tmp_path, text, target=3, header=False)
    assert one.spec.samples == {"n0": 40} and one.classes == ["0", "1"]
    assert list(one.columns) == ["1", "2"] and one.columns["1"]["mean"] == 20


def test_numbers_that_count_up_can_be_a_header(tmp_path):
    text = "0,1,2\n" + "".join(f"{n}.5,{n % 7},{n % 2}\n" for n in range(40))
    assert list(read(tmp_path, text, target=2).columns) == ["0", "1"]


@pytest.mark.parametrize("written", ["-999", "-999.0", "-999.000", "-9.99e2"])
def test_a_number_that_stands_for_missing_matches_by_value(tmp_path, written):
    text = "gas,outcome\n" + f"2.4,yes\n2.6,no\n{written},no\n2.5,{written}\n" * 10
    one = read(tmp_path, text, missing=[-999])
    assert one.columns["gas"]["mean"] == pytest.approx(2.5) and one.classes == ["no", "yes"]


def test_a_last_row_is_totals_only_if_its_numbers_add_up(tmp_path):
    text = "operation,seconds,outcome\n" + "sort,1.5,yes\njoin,2.5,no\n" * 10
    assert read(tmp_path, text + "sum,2,no\n").spec.samples == {"n0": 21}
    with pytest.raises(InputError, match="row 22 holds totals"):
        read(tmp_path, text + "sum,40,no\n")


def test_one_message_lists_all_of_a_files_problems(tmp_path):
    text = with_line(3, "heavy,1,a,soon,no", with_line(6, "light,inf,a,,no", with_line(9, "1,2")))
    with pytest.raises(InputError, match="the data has 4 problems") as raised:
        read(tmp_path, text)
    for part in ("row 11: 2 fields", "'heavy'", "'light' in row 7", "'soon'", "'inf' is infinite"):
        assert part in str(raised.value)


def test_no_break_spaces_indent_a_topology_like_plain_ones(tmp_path):
    text = "peers:\n~~- id:~north\n~~~~listen: true\n~~-~id: south\ngraph: ring\nmodel: mlp\n"
    (path := tmp_path / "t.yaml").write_bytes(f"{text}data: digits".replace("~", "\xa0").encode())
    assert list(load_topology(path).ids) == ["north", "south"]


def test_data_frames_train_as_their_files_do(tmp_path):
    frames = [pd.DataFrame(patients(120, seed)) for seed in range(3)]
    frames[0].loc[3, "age"] = None
    for place, rows in enumerate(frames):
        rows.to_csv(tmp_path / f"{place}.csv", index=False)
    files = [
        {"name": "csv", "path": tmp_path / f"{place}.csv", "test": tmp_path / "2.csv"}
        for place in range(2)
    ]
    pairs = [(rows, frames[2]) for rows in frames[:2]]
    one, other = (
        dasgd_node.simulate("linear", data, target="outcome", iterations=5).state_dict()
        for data in (files, pairs)
    )
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_a_data_frame_is_named_with_its_row():
    rows = pd.DataFrame(patients(60, 0)).astype({"dose": object})
    with pytest.raises(InputError, match="needs `target`"):
        dasgd_node.simulate("linear", [rows])
    rows.loc[7, "dose"] = "high"
    with pytest.raises(InputError, match=r"datasets\[0\], row 7, column 'dose': 'high'"):
        dasgd_node.simulate("linear", [rows], target="outcome")
