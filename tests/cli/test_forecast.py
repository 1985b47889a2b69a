"""`dasgd check --link`, against the bytes of real runs."""

import re
from argparse import ArgumentTypeError

import pytest
import yaml

from dasgd_node.cli.commands.check import link
from dasgd_node.cli.main import main
from tests.harness import ring, simulated, summary

UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


def forecast(document, folder, capsys, typed):
    (file := folder / "topology.yaml").write_text(yaml.safe_dump(document))
    assert not main(["check", str(file), "--link", typed])
    told = capsys.readouterr().out
    size, unit = re.search(r"forecast +([\d.,]+) (\w+) a peer", told).groups()
    return float(size.replace(",", "")) * UNITS[unit], told


def digits(**keys):
    training = {"iterations": 64, "batch_size": 8}
    return ring(3, model="mlp", data={"name": "digits"}, algorithm="auto", training=training) | keys


@pytest.mark.parametrize(
    ("keys", "error"),
    # Scores and notes, which the forecast leaves out, weigh more where little else is sent.
    [({}, 0.05), ({"algorithm": "dsgd"}, 0.05), ({"network": {"traffic": "low"}}, 0.4)],
    ids=str,
)
def test_the_forecast_is_near_what_a_run_sends(tmp_path, capsys, keys, error):
    expected, _ = forecast(digits(**keys), tmp_path, capsys, "10Gbit/s,0ms")
    simulated(digits(**keys), tmp_path / "run")
    sent = sum(summary(tmp_path / f"run/n{index}")["bytes_sent"] for index in range(3)) / 3
    assert sent == pytest.approx(expected, rel=error)


def test_a_slow_link_is_forecast_at_the_pace_that_the_peers_would_choose(tmp_path, capsys):
    assert "3-bit values every 3" in forecast(digits(), tmp_path, capsys, "100kbit/s")[1]


def test_a_private_run_is_forecast_unrounded_for_its_planned_steps(tmp_path, capsys):
    private = digits(privacy={"epsilon": 3}, training={})
    told = forecast(private, tmp_path, capsys, "100kbit/s")[1]
    assert "32-bit values every iteration" in told
    assert "as the plan would be" in told


@pytest.mark.parametrize("typed", ["20Mbit/s", "20 mbps", " 0.02 Gb/s, 20 ms", "20000KBIT,20ms"])
def test_a_link_is_read_as_people_type_it(typed):
    assert link(typed) == (2.5e6, 0.02)


@pytest.mark.parametrize("typed", ["20", "20MB/s", "0Mbit/s", "2,5Mbit/s", "fast"])
def test_an_ambiguous_link_is_refused(typed):
    with pytest.raises(ArgumentTypeError, match="such as 20Mbit/s"):
        link(typed)
