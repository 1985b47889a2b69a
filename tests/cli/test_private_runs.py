"""What the commands show of a private run, before, during and after it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from dasgd_node.cli.main import main
from dasgd_node.cli.progress import line, print_outcome
from dasgd_node.deploy.monitoring import metrics_page, serving
from dasgd_node.deploy.preflight.device import check_device
from dasgd_node.node.tally import tally_folder
from dasgd_node.topology.overview import overview
from dasgd_node.topology.reading import parse_topology
from tests.cli.test_monitoring import scrape
from tests.deploy.running import prepared, running
from tests.harness import dasgd, free_ports, metrics, ring, simulated, write_topology

PRIVATE = {"epsilon": 3}
COUPLED = """
def loss(output, target):
    return (output - output.mean(0)).square().mean()
"""


@pytest.fixture
def sites(tmp_path):
    """A private topology of three tables, of 300, 500 and 700 rows."""
    for index, count in enumerate((300, 500, 700)):
        values = np.random.default_rng(index).normal(size=count)
        rows = (f"{value},{'ab'[int(value > 0)]}" for value in values)
        (tmp_path / f"{index}.csv").write_text("\n".join(["x,y", *rows]))
    peers = [{"id": f"n{index}", "data": {"path": f"{index}.csv"}} for index in range(3)]
    data = {"name": "csv", "target": "y", "classes": ["a", "b"]}
    return ring(peers=peers, data=data, privacy=PRIVATE, training={"iterations": 10})


@pytest.fixture
def checked(tmp_path, capsys):
    def check(document):
        assert main(["check", str(write_topology(tmp_path, document))]) == 0
        return capsys.readouterr().out

    return check


def device(document, folder):
    return {found.subject: found for found in check_device(parse_topology(document, folder), "n0")}


@pytest.mark.parametrize(
    ("privacy", "expected"),
    [
        (None, "real devices will refuse"),
        ("trusted", "can work out one another's rows"),
        ({"epsilon": 0.5, "colluders": 2}, "epsilon 0.5 and delta 1e-05 .* any 2 members"),
    ],
)
def test_the_overview_names_the_level(sites, tmp_path, privacy, expected):
    topology = parse_topology(sites | {"privacy": privacy}, tmp_path)
    assert re.search(expected, overview(topology)["privacy"])


def test_check_shows_the_plan_that_the_run_then_follows_and_its_tally(sites, tmp_path, checked):
    before = checked(sites)
    assert "for 1,500 people" in before
    assert not tally_folder().exists() and not re.search("(?m)^  tally", before)
    summary = simulated(sites, tmp_path / "out", folder=tmp_path)
    (release,) = json.loads((tmp_path / "out/n0/budget.json").read_text())["spending"]["training"]
    steps, batch, sigma = re.search(r"(\d+) steps, \D+([\d,]+) \D+([\d.]+),", before).groups()
    assert int(steps) == release["count"] == 10
    assert int(batch.replace(",", "")) == round(0.9 * 1500 * release["rate"])
    assert float(sigma) == pytest.approx(release["sigma"], rel=0.05)
    spent = f"n0, n1, n2: epsilon {summary['epsilon']:.3g} spent on this data in 1 run"
    assert spent in checked(sites)


def test_check_says_what_it_assumes_of_data_that_is_elsewhere(sites, tmp_path, checked):
    (tmp_path / "2.csv").unlink()
    some = checked(sites)
    assert "for 1,200 people" in some and "n2: 400 people a peer" in some
    assert re.search(r"not loaded +n2: cannot read", some)
    for index in (0, 1):
        (tmp_path / f"{index}.csv").unlink()
    assert re.findall(r"for ([\d,]+) people", checked(sites)) == ["1,000", "10,000", "100,000"]


def test_check_shows_why_the_data_at_hand_gives_no_plan(sites, tmp_path, checked):
    shown = checked(sites | {"data": sites["data"] | {"limit": 100}})
    assert re.search(r"no plan .*data.limit cannot be private", shown)


def test_a_device_tries_the_private_gradient_and_spends_nothing(sites, tmp_path):
    found = device(sites, tmp_path)
    assert "a private gradient of 64 people" in found["model"].text
    assert not any(finding.failure for finding in found.values())
    assert not list(tally_folder().iterdir())


def test_a_device_refuses_what_cannot_be_private(sites, tmp_path):
    (tmp_path / "coupled.py").write_text(COUPLED)
    for change, cause in (
        ({"training": {"loss": "coupled:loss"}}, "privacy: trusted"),
        ({"data": sites["data"] | {"limit": 100}}, "cannot be private"),
    ):
        refusal = device(sites | change, tmp_path)["data and model"]
        assert (refusal.verdict, cause in refusal.text) == ("FAIL", True)


def test_a_device_needs_a_folder_for_its_tally(sites, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "0.csv"))
    found = device(sites, tmp_path)["tally folder"]
    assert (found.verdict, "XDG_STATE_HOME" in found.mend) == ("FAIL", True)


def test_a_running_node_tells_epsilon_and_no_loss_or_score(tmp_path):
    path = prepared(tmp_path, ring(2, privacy=PRIVATE, training={"iterations": 20}))
    (port,) = free_ports(1)
    with running(path) as network:
        network.until_paused()
        told = json.loads(dasgd("status", path, "--json", "--timeout", 60).stdout)["peers"][0]
        heading, row, _ = dasgd("status", path, "--timeout", 60).stdout.splitlines()
        status = network.nodes["n0"].status
        with serving(metrics_page(status), f"127.0.0.1:{port}", "metrics"):
            scraped, progress = scrape(port), line(status())
        network.finish()
    spent = metrics(network.out / "n0")[3]["epsilon"]
    assert 0 < spent < 3
    assert (told["epsilon"], told["loss"], told["scores"]) == (spent, None, {})
    assert (heading.split()[5], row.split()[5]) == ("epsilon", f"{spent:.3g}")
    assert f"epsilon {spent:.3g}" in progress and "loss" not in progress
    assert scraped["dasgd_epsilon", "n0"] == spent
    assert not {"dasgd_loss", "dasgd_score"} & {name for name, *_ in scraped}


def test_the_last_lines_of_a_run_without_a_score_show_the_tally(capsys):
    summary = {"stop_reason": "budget", "iterations": 9, "epochs": 1, "seconds": 1, "missing": []}
    spent = {"epsilon": 2.5, "delta": 1e-6, "tally": {"epsilon": 4.25, "runs": 3}}
    print_outcome(summary | spent | {"test_accuracy": None}, Path("model"))
    ending, privacy, scores, _ = capsys.readouterr().out.splitlines()
    assert ending.endswith("and 1.0 s.") and scores.startswith("The network released no score")
    assert re.fullmatch(r".* 2\.5 at delta 1e-06; the tally of 3 runs .* 4\.25\.", privacy)
