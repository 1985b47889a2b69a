"""Each tutorial's commands, taken from its page, run and print what the page shows."""

import io
import re
import runpy
import shlex
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pandas as pd
import pytest
import torch

from dasgd_node.cli.main import _parser
from dasgd_node.errors import NetworkError
from dasgd_node.topology.reading import load_topology
from tests.cli.finished import command, predicted
from tests.harness import ROOT, eventually, free_ports, summary

DECIMAL = r"-?\d+\.\d+"
MEASURE = r"\d+(?:\.\d+)?(?:e[-+]\d+)?(?: [kMG]?B)?"
TRAINED = re.compile(r"test accuracy (9\d|100)\.")
RELAY_ADDRESS = "127.0.0.1:50051"


def form(line, figures):
    return re.sub(figures, "#", line).split()


def find(shown, printed, figures):
    """The printed line for each shown one, in order, which may differ in `figures`; else None."""
    rest = iter(printed.splitlines())
    return [
        next((other for other in rest if form(other, figures) == form(line, figures)), None)
        for line in shown.splitlines()
    ]


class Reader:
    """Types a page's commands in this process, which spares importing torch for each.

    A command that ends in `&` runs in a thread until it ends, and `wait` waits for all of those.
    """

    def __init__(self, page, pool):
        self.page = (ROOT / "docs" / page).read_text()
        self._pool, self._jobs = pool, []

    def blocks(self, language):
        return re.findall(rf"^```{language}\n(.*?)^```", self.page, re.M | re.S)

    def follow(self, figures):
        """Gives each line that the page shows, and the printed one. `figures` may differ."""
        pairs = []
        for typed, shown in re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", self.page, re.M):
            if typed.startswith("dasgd status"):
                printed = self._watch(typed, shown, figures)
            else:
                printed = self._type(typed)
            found = find(shown, printed, figures)
            assert all(found), f"`{typed}` prints\n{printed}\nand the page shows\n{shown}"
            pairs += zip(shown.splitlines(), found, strict=True)
        return pairs

    def _type(self, typed):
        match shlex.split(typed):
            case ["python", script]:
                runpy.run_path(script)
            case ["dasgd", *arguments, "&"]:
                parsed = _parser().parse_args(arguments)
                self._jobs.append(self._pool.submit(parsed.run, parsed))
            case ["dasgd", *arguments]:
                return command(*arguments)
            case ["wait"]:
                for job in self._jobs:
                    job.result(timeout=240)
            case _:
                pytest.fail(f"the tests cannot type `{typed}`")
        return ""

    def _watch(self, typed, shown, figures):
        """Repeats `dasgd status`, as a reader would, until the page's nodes are well trained."""

        def printed_once_there():
            time.sleep(0.2)
            for job in self._jobs:
                if job.done():
                    job.result()
            with suppress(NetworkError):
                printed = self._type(typed)
                return all(find(shown, printed, figures)) and TRAINED.search(printed) and printed

        return eventually(printed_once_there, f"`{typed}` to print\n{shown}")


@pytest.fixture
def tutorial(tmp_path, monkeypatch):
    """Opens a page, in a copy of the folder that it tells its reader to enter."""
    interrupts = []

    def leave_on_signals():
        interrupts.append(leaving := threading.Event())
        return leaving

    monkeypatch.setattr("dasgd_node.cli.signals.leave_on_signals", leave_on_signals)

    def open_page(page):
        reader = Reader(page, pool)
        (folder,) = re.findall(r"^cd (examples/\w+)$", reader.page, re.M)
        litter = shutil.ignore_patterns("data", "runs", "certs", "bundles", "*.onnx")
        shutil.copytree(ROOT / folder, tmp_path, ignore=litter, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        files = [path.read_text() for path in tmp_path.glob("*.yaml")]
        for block in reader.blocks("yaml"):
            assert any(block in file for file in files), f"no file in {folder} has\n{block}"
        return reader

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(8) as pool:
        yield open_page
        for leaving in interrupts:
            leaving.set()
    torch.set_num_threads(threads)


def test_hospitals_get_the_figures_that_the_page_shows(tutorial):
    reader = tutorial("four-sites.md")
    for pair in reader.follow(DECIMAL):
        shown, printed = (list(map(float, re.findall(DECIMAL, line))) for line in pair)
        assert printed == pytest.approx(shown, rel=0.01), pair
    table = pd.read_csv("runs/survival/west/coefficients.csv")
    for term, ratio in zip(table["term"], table["hazard_ratio"], strict=True):
        shown = reader.page.split(f"| {term} | ")[1].split()[0]
        assert ratio == pytest.approx(float(shown), abs=0.006)
    assert load_topology(Path("private.yaml")).budget.epsilon == 3


def test_cameras_meet_at_a_relay_and_one_joins_while_they_train(tutorial):
    reader, (port,) = tutorial("cameras.md"), free_ports(1)
    for path in Path().glob("*.yaml"):
        path.write_text(path.read_text().replace(RELAY_ADDRESS, f"127.0.0.1:{port}"))
    reader.follow(MEASURE)
    run = Path("runs/fleet")
    models = {path.parent.name: path.read_bytes() for path in run.glob("*/model.safetensors")}
    assert models == dict.fromkeys(["door", "gate", "yard"], models["door"])
    ended = summary(run / "yard")
    assert (ended["stop_reason"], ended["pace"]["bits"]) == ("stopped", 3)
    assert set(ended["took_part"]) == {"door", "gate", "yard"}
    assert ended["test_accuracy"] > 0.9
    # All three hold the test set, and each of its pictures counts once.
    assert ended["test_samples"] == len(list(Path("data/test").glob("*/*.png")))
    assert not Path("data/yard/4").exists()
    assert predicted(run / "yard", "data/test/4/100.png")[0]["prediction"] == "4"


def test_offices_fine_tune_a_model_that_sorts_phrases_that_it_was_not_trained_on(tutorial):
    reader = tutorial("offices.md")
    reader.follow(MEASURE)
    assert summary(Path("runs/teams"))["test_accuracy"] >= 0.8
    (script,) = reader.blocks("python")
    with redirect_stdout(printed := io.StringIO()):
        exec(script, {})
    assert printed.getvalue() == "delivery\n"
