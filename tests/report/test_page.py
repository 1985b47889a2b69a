import base64
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from dasgd_node.cli.main import main
from dasgd_node.report.run_report import run_report
from dasgd_node.report.runs import load_run
from tests.harness import ROOT, ring, simulated
from tests.report.folders import rows, write_listing, write_node, write_run

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
AWKWARD = "_<b>$\\oops{$&表\x1b"


class Page(HTMLParser):
    """A page's text, its tables' rows, and the text in each figure."""

    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.rows, self.figures, self.links = "", set(), [], {}, []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "tr":
            self.rows.append([])
        elif tag == "figure":
            self._figure = attributes["id"]
        elif tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].partition(",")[2]))
            self.figures[self._figure] = [text.text for text in svg.findall(".//{*}text")]

    def handle_data(self, data):
        self.text += data
        if self.lasttag == "td" and data.strip():
            self.rows[-1].append(data)

    def row(self, first):
        return next(row for row in self.rows if row[:1] == [first])


def reported(folder, *options):
    assert main(["report", str(folder), *options]) == 0
    return Page(folder / "report.html")


def charts(folder):
    return {chart.name: chart.axes for chart in run_report(load_run(folder)).charts}


def test_a_real_run_gets_every_figure_and_its_own_numbers(tmp_path):
    summary = simulated(ring(3, training={"epochs": 2}), tmp_path)
    page = reported(tmp_path, "--figures", "png")
    assert f"used its budget: test accuracy {summary['test_accuracy']:.2%}" in page.text
    site, node = (row for row in page.rows if row[:1] == ["n2"])
    assert (site[1], node[1:3]) == ("test set", ["budget", str(summary["iterations"])])
    assert page.row("Network")[2] == f"{summary['test_samples']:,}"
    assert list(page.figures) == [
        *("roc", "precision-recall", "calibration", "confusion"),
        *("accuracy", "test-loss", "loss", "stepsize", "bytes"),
        *("time", "timeline", "graph"),
    ]
    assert {"n0", "n1", "n2", "network", "settling"} <= set(page.figures["accuracy"])
    assert {"0.33", "n0 (0.33)"} <= set(page.figures["graph"])
    assert all(link.startswith("data:") for link in page.links)
    assert not re.search("//|url\\(|@import", page.text)
    for name in page.figures:
        with Image.open(tmp_path / "report-figures" / f"{name}.png") as picture:
            assert picture.width == 880


def test_nodes_that_disagree_get_a_chart_of_it(tmp_path):
    (line, *_) = charts(write_run(tmp_path))["disagreement"].lines
    assert set(line.get_ydata()) == {1e-3}


def test_a_private_run_shows_what_it_spent_and_which_figures_are_exact(tmp_path):
    document = ring(2, privacy={"epsilon": 2}, training={"iterations": 10})
    simulated(document, tmp_path / "first")
    summary = simulated(document, out := tmp_path / "second")
    page, tally = reported(out), summary["tally"]["epsilon"]
    assert 2 < tally < 4
    assert f"test accuracy {summary['test_accuracy']:.2%} (a noisy estimate)" in page.text
    assert f"at delta 1e-05; the tally of 2 runs on this data is epsilon {tally:.3g}" in page.text
    assert ("epsilon" in page.figures, "network" in page.figures["accuracy"]) == (True, False)

    for path in out.glob("*/summary.json"):
        kept = {k: v for k, v in json.loads(path.read_text()).items() if not k.startswith("test_")}
        path.write_text(json.dumps(kept))
        path.with_name("scores.json").unlink()
    unscored = reported(out)
    assert "released no score" in unscored.text
    assert f"{kept['local_test_accuracy']:.2%}" in unscored.row(kept["id"])
    for path in out.glob("*/summary.json"):
        path.unlink()
    unfinished = reported(out)
    assert "spent at most epsilon" in unfinished.text
    assert "None" not in page.text + unscored.text + unfinished.text


def test_an_older_releases_folder_is_reported_without_torch_or_grpc(tmp_path):
    older, out = ROOT / "tests" / "formats" / "1", tmp_path / "new" / "old.html"
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "dasgd_node",
        "report",
        older,
        "--out",
        out,
    ]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {line.rpartition("|")[2].strip() for line in imports.splitlines()} & {
        "torch",
        "grpc",
    }
    page = Page(out)
    assert "The run has not finished" in page.text
    assert list(page.figures) == ["accuracy", "test-loss", "loss", "stepsize", "bytes", "timeline"]


def test_an_absence_is_a_gap_between_its_two_marks(tmp_path):
    events = [
        {"iteration": 10, "event": "lost", "peers": ["b"]},
        {"iteration": 30, "event": "joined", "peers": ["b"]},
    ]
    write_node(tmp_path / "a", "a", ["a", "b"], rows(range(61)), events, settled_from=40)
    write_node(tmp_path / "b", "b", ["a", "b"], rows([*range(11), *range(31, 61)]))
    drawn = charts(tmp_path)
    shapes = {shape.get_label(): shape for shape in drawn["timeline"].collections}
    spans = {
        name: [tuple(path.get_extents().intervalx) for path in shapes[name].get_paths()]
        for name in ("training", "settling")
    }
    assert spans == {"training": [(0, 40), (0, 10), (30, 40)], "settling": [(40, 60)] * 2}
    assert shapes["lost"].get_offsets().tolist() == [[10, 1]]
    assert shapes["joined"].get_offsets().tolist() == [[30, 1]]
    assert [np.isnan(line.get_ydata()).sum() for line in drawn["stepsize"].lines[:2]] == [0, 1]
    assert drawn["stepsize"].get_yscale() == drawn["loss"].get_yscale() == "log"
    parts = [shape.get_paths()[0].get_extents().width for shape in drawn["time"].collections]
    assert parts == [7.5, 3.75, 3.75]


def test_a_diverged_run_says_why_and_users_text_stays_text(tmp_path):
    metrics = list(rows(range(5)))
    for row, loss in zip(metrics, [1e-320, 1e30, 1e308, float("inf"), None], strict=True):
        row |= {"loss": loss, "stepsize": 1e-300}
    event = {"iteration": 2, "event": AWKWARD, "peers": [AWKWARD], "message": AWKWARD}
    failure = {"finished": False, "stop_reason": "diverged", "error": "<script>1 / 0</script>"}
    write_node(tmp_path / "a", AWKWARD, [AWKWARD, "b"], metrics, [event], **failure)
    page = reported(tmp_path)
    assert "The run diverged" in page.text
    assert f"{AWKWARD}: <script>1 / 0</script>" in page.text
    assert "no folder here for b" in page.text
    assert not page.tags & {"script", "b"}
    for name in ("loss", "time", "timeline"):
        assert AWKWARD[:-1] in map(str.strip, page.figures[name])


def test_a_node_that_still_awaits_its_peers_is_reported(tmp_path):
    write_node(tmp_path / "a", "a", ["a", "b"], [])
    assert reported(tmp_path).row("a") == ["a", "unfinished", "0"]


def test_a_loss_that_goes_below_zero_stays_in_sight(tmp_path):
    write_run(tmp_path, shift=-1)
    assert charts(tmp_path)["loss"].get_ylim()[0] < -0.5


def test_the_page_stays_small_for_many_nodes_and_many_rows(tmp_path):
    wide = write_run(tmp_path / "wide", [f"n{i}" for i in range(256)], 30)
    assert "each of 256 nodes" in reported(wide).figures["loss"]
    assert (wide / "report.html").stat().st_size < 1e6
    long = charts(write_run(tmp_path / "long", ["a"], 20_000))
    assert max(len(line.get_xdata()) for axes in long.values() for line in axes.lines) < 500


@pytest.fixture
def comparison(tmp_path):
    for name, accuracy in {"a0": 0.90, "a1": 0.91, "a2": 0.92, "b0": 0.5, "torn": 0.5}.items():
        write_run(tmp_path / name, shift=accuracy / 10, test_accuracy=accuracy)
    write_run(tmp_path / "b1", finished=False, stop_reason="diverged", error="it blew up")
    write_run(tmp_path / "b2")
    (tmp_path / "torn" / "a" / "summary.json").write_text("{")
    cases = {"good": ["a0", "a1", "a2"], AWKWARD: ["b0", "b1", "b2", "b3", "torn"], "../..": ["c"]}
    write_listing(tmp_path, cases)
    return tmp_path


def test_a_comparison_averages_the_finished_runs_and_names_the_others(comparison):
    page = reported(comparison)
    # t is 4.303 for three seeds, and their standard error is 1% / sqrt(3).
    assert page.row("good")[1] == "91.00% ± 2.48%"
    assert (page.row(AWKWARD)[1], page.row(AWKWARD)[3]) == ("50.00%", "1 of 5")
    assert "4 of 9 runs finished" in page.text
    assert "good has the highest mean test accuracy" in page.text
    assert [AWKWARD, "1", "diverged", "it blew up"] in page.rows
    assert "1 diverged, 1 unfinished, 2 missing, 1 unreadable" in page.text
    assert {"good", AWKWARD[:-1]} <= set(map(str.strip, page.figures["test-accuracy-by-epoch"]))


def test_tensorboard_reads_the_curves_once_however_often_they_are_written(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    write_node(
        tmp_path / "a", "../a", ["../a"], [{"iteration": i, "loss": 4 - i} for i in range(4)]
    )
    for _ in range(2):
        reported(tmp_path, "--tensorboard")
    (folder,) = (tmp_path / "report-tensorboard").iterdir()
    points = EventAccumulator(str(folder)).Reload().Tensors("loss")
    values = [
        (p.step, *np.frombuffer(p.tensor_proto.tensor_content, "f4"), *p.tensor_proto.float_val)
        for p in points
    ]
    assert values == [(0, 4), (1, 3), (2, 2), (3, 1)]


def test_tensorboard_without_its_extra_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    write_node(tmp_path / "a", "a", ["a"], [])
    assert main(["report", str(tmp_path), "--tensorboard"]) == 2
    assert "dasgd-node[tensorboard]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["comparison.json"], "comparison.json is not a folder"),
        (["empty"], "no run in empty"),
        (["a0", "."], "holds a comparison"),
        (["a0", "--out", "a0/a/summary.json"], "must end in .html"),
    ],
)
def test_bad_arguments_are_one_line(comparison, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(comparison)
    (comparison / "empty").mkdir()
    assert main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
