import subprocess
import sys

from tests.harness import ROOT, dasgd, ring, summary, write_topology


def test_check_shows_the_spectral_gap_and_the_traffic():
    result = dasgd("check", ROOT / "deploy" / "paper-ring.yaml")
    assert result.returncode == 0
    assert "0.4146" in result.stdout
    assert "MB" in result.stdout


def test_check_and_help_load_neither_torch_nor_grpc():
    for arguments in (["--help"], ["check", ROOT / "deploy" / "paper-ring.yaml"]):
        command = [sys.executable, "-X", "importtime", "-m", "dasgd_node", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "dasgd_node.cli.main" in loaded
        assert not loaded & {"torch", "grpc"}


def test_bad_input_is_one_line_and_exit_code_2(tmp_path):
    missing = dasgd("launch", tmp_path / "none.yaml", "--out", tmp_path)
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
    stranger = dasgd("node", write_topology(tmp_path, ring()), "--id", "n11", "--out", tmp_path)
    assert stranger.returncode == 2
    assert "did you mean 'n1'" in stranger.stderr


def test_simulate_trains_and_writes_the_runs_summary(tmp_path):
    path = write_topology(tmp_path, ring(3, training={"epochs": 4}))
    result = dasgd("simulate", path, "--out", tmp_path / "out")
    assert "used its budget" in result.stdout
    assert summary(tmp_path / "out")["test_accuracy"] > 0.9
