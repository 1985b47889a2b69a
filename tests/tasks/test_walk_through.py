"""The commands in docs/four-sites.md run, and print what the page shows."""

import re
import runpy
import shlex
import shutil

import pandas as pd
import pytest

from dasgd_node.topology.reading import load_topology
from tests.cli.finished import command
from tests.harness import ROOT

NUMBER = r"-?\d+\.\d+"


def test_the_page_shows_what_its_commands_print(tmp_path, monkeypatch):
    litter = shutil.ignore_patterns("data", "runs", "*.onnx")
    shutil.copytree(ROOT / "examples/four_sites", tmp_path, ignore=litter, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    page = (ROOT / "docs/four-sites.md").read_text()
    for typed, shown in re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", page, re.M):
        program, *arguments = shlex.split(typed)
        if program == "python":
            runpy.run_path(arguments[0])
            continue
        printed = iter(command(*arguments).splitlines())
        for line in shown.splitlines():
            form = re.sub(NUMBER, "#", line)
            found = next((p for p in printed if re.sub(NUMBER, "#", p) == form), None)
            assert found, f"`{typed}` does not print: {line}"
            ours, theirs = (list(map(float, re.findall(NUMBER, text))) for text in (found, line))
            assert ours == pytest.approx(theirs, rel=0.01)
    table = pd.read_csv("runs/survival/west/coefficients.csv")
    for term, ratio in zip(table["term"], table["hazard_ratio"], strict=True):
        assert ratio == pytest.approx(float(page.split(f"| {term} | ")[1].split()[0]), abs=0.006)
    assert page.split("```yaml\n")[1].split("```")[0] in (tmp_path / "readmission.yaml").read_text()
    assert load_topology(tmp_path / "private.yaml").budget.epsilon == 3
