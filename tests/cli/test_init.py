"""`dasgd init` writes projects that work as they are."""

import logging
import re
import subprocess
import sys

import pytest
import yaml

import dasgd_node
from dasgd_node.topology.reading import parse_topology
from tests.harness import dasgd, summary


def test_the_printed_commands_train_and_predict(tmp_path):
    printed = dasgd("init", cwd=tmp_path).stdout
    launch, predict = (line.split() for line in re.findall(r"  dasgd (.*)", printed))
    launched = dasgd(*launch, cwd=tmp_path)
    assert (launched.returncode, "warning" in launched.stderr) == (0, False), launched.stderr
    assert launched.stderr.count("the task is") == 3
    assert summary(tmp_path / "runs/first")["test_accuracy"] > 0.9
    assert re.search(r"It spent epsilon (3|2\.9\d?) at delta 1e-05\.\n.*noisy", launched.stdout)
    assert len(re.findall("good|fair|poor", dasgd(*predict, cwd=tmp_path).stdout)) == 5


@pytest.mark.parametrize(
    ("kind", "inputs", "expected"),
    [
        ("images", "data/new", ["circle", "square", "triangle"]),
        ("python", "data/new.npy", [1, 1, 0]),
    ],
)
@pytest.mark.long
def test_the_other_projects_learn_their_task(tmp_path, kind, inputs, expected, caplog, monkeypatch):
    dasgd("init", tmp_path, "--kind", kind)
    monkeypatch.setattr(logging.getLogger("dasgd"), "propagate", True)
    dasgd_node.simulate(topology=tmp_path / "topology.yaml", out=tmp_path / "out")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert 2.9 < summary(tmp_path / "out")["epsilon"] <= 3
    assert dasgd_node.predict(tmp_path / "out/north", tmp_path / inputs) == expected


@pytest.mark.parametrize("kind", ["csv", "images", "python"])
def test_the_commented_keys_are_valid(tmp_path, kind):
    dasgd("init", tmp_path, "--kind", kind)
    text = (tmp_path / "topology.yaml").read_text()
    uncommented, count = re.subn(r"(?m)^( *)# ( *[a-z_]+:)", r"\1\2", text)
    assert count >= 4
    assert parse_topology(yaml.safe_load(uncommented), tmp_path).training.epochs == 20


def test_nothing_is_written_over(tmp_path):
    (tmp_path / "topology.yaml").write_text("mine")
    result = dasgd("init", tmp_path)
    assert result.returncode == 2 and "exists already" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_importing_the_package_and_init_need_no_torch(tmp_path):
    code = "from dasgd_node.cli.main import main; import sys; main(['init']); print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (tmp_path / "topology.yaml").exists()
    assert not {"torch", "grpc", "pyarrow"} & set(ran.stdout.split())
