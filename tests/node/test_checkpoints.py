import os
import shutil
import subprocess
import threading

import pytest
import torch
from safetensors.torch import load_file, save

from dasgd_node.errors import InputError, Interrupted, StorageError
from dasgd_node.node import record
from tests import problems
from tests.harness import metrics, ring, simulated, summary

NOISY = {"model": {"factory": "tests.problems:noisy_model"}}


def noisy(algorithm="auto", count=4, **training):
    settings = {"batch_size": 8, "dtype": "float32", "l2": 0, "iterations": 90} | training
    return ring(count, **problems.line(algorithm, **settings) | NOISY)


def interrupt(document, out, at):
    leaving = threading.Event()
    with pytest.raises(Interrupted):
        simulated(
            document, out, None, lambda row: row["iteration"] == at and leaving.set(), leaving
        )


def trace(folder):
    """The metrics, without what depends on the clock or on meeting again."""
    totals = ("seconds", "gradient_seconds", "waiting_seconds", "bytes_sent")
    return [row | dict.fromkeys(totals) for row in metrics(folder)]


@pytest.mark.parametrize(
    "document",
    [
        noisy(),
        noisy({"name": "paper", "mixing_rounds": 1, "settle": True}),
        ring(4, **problems.line()),
    ],
    ids=["auto", "paper", "full batch"],
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, document):
    """The second stop falls in the settling phase."""
    simulated(document, tmp_path / "unbroken")
    for stop in (17, 58):
        interrupt(document, tmp_path / "broken", stop)
    simulated(document, tmp_path / "broken")
    for peer in ("n0", "n3"):
        unbroken, broken = tmp_path / "unbroken" / peer, tmp_path / "broken" / peer
        assert trace(broken) == trace(unbroken)
        model = "model.safetensors"
        assert (broken / model).read_bytes() == (unbroken / model).read_bytes()


def test_nodes_stopped_by_sigterm_resume_bit_for_bit(devices, tmp_path):
    document = noisy(count=2, loss="tests.problems:scripted_mse", pace="fixed")
    nodes = devices(document)
    nodes.start(env={"SIGNAL": "SIGTERM", "SIGNAL_CALL": "50"})
    assert nodes.wait() == [130, 130]
    assert 0 < summary(nodes.out / "n0")["iterations"] < 90
    nodes.start()
    assert nodes.wait() == [0, 0]
    simulated(document, tmp_path / "unbroken")
    model = "n1/model.safetensors"
    assert (nodes.out / model).read_bytes() == (tmp_path / "unbroken" / model).read_bytes()


def flipped(data):
    return data[:-200] + bytes([data[-200] ^ 1]) + data[-199:]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data, folder: data[: len(data) // 2], "is cut short"),
        (lambda data, folder: b"", "is cut short"),
        (lambda data, folder: flipped(data), "checksum does not match"),
        (lambda data, folder: save({"w": torch.ones(1)}), "is not a dasgd checkpoint"),
        (lambda data, folder: (folder / "n0/checkpoint.safetensors").read_bytes(), "belongs to n0"),
    ],
)
def test_a_torn_or_foreign_checkpoint_is_named_and_left_alone(tmp_path, spoil, words):
    interrupt(noisy(count=2), tmp_path, 3)
    path = tmp_path / "n1" / "checkpoint.safetensors"
    path.write_bytes(spoilt := spoil(path.read_bytes(), tmp_path))
    rows = metrics(tmp_path / "n1")
    with pytest.raises(StorageError, match=f"n1: cannot resume.*{words}"):
        simulated(noisy(count=2), tmp_path)
    assert path.read_bytes() == spoilt
    assert metrics(tmp_path / "n1") == rows


def test_a_checkpoint_of_other_settings_or_a_later_format_is_refused(tmp_path, monkeypatch):
    interrupt(noisy(count=2), tmp_path, 3)
    with pytest.raises(StorageError, match=r"training.seed differs: 42 at the checkpoint, 7"):
        simulated(noisy(count=2, seed=7), tmp_path)
    monkeypatch.setattr(record, "FORMAT", 1)
    with pytest.raises(StorageError, match="has format 4, and this release reads up to 1"):
        simulated(noisy(count=2), tmp_path)


def test_a_checkpoint_has_the_usual_permissions_and_a_torn_draft_is_cleared(tmp_path):
    interrupt(noisy(count=2), tmp_path, 3)
    (torn := tmp_path / "n0" / ".tmpAb12Cd").write_bytes(b"half a checkpoint")
    simulated(noisy(count=2), tmp_path)
    assert not torn.exists()
    assert len({path.stat().st_mode for path in (tmp_path / "n0").glob("[!.]*.*")}) == 1


def test_a_finished_run_is_never_overwritten(tmp_path):
    document = noisy(count=2, iterations=5)
    simulated(document, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*.*") if path.name != ".lock"}
    with pytest.raises(StorageError, match="holds a finished run"):
        simulated(document, tmp_path)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("finished", [True, False])
def test_a_node_of_an_older_run_cannot_take_over_a_new_one(tmp_path, finished):
    document = noisy(count=3, iterations=9)
    simulated(document, tmp_path) if finished else interrupt(document, tmp_path, 3)
    for peer in ("n1", "n2"):
        shutil.rmtree(tmp_path / peer)
    with pytest.raises(InputError, match=r"n0: it holds an older run that most peers \(n1, n2\)"):
        simulated(document, tmp_path)
    assert not list(tmp_path.glob("n[12]/*.safetensors"))


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_leaves_the_last_good_checkpoint(small_disk, tmp_path):
    document = noisy(count=2) | {"network": {"checkpoint_every": 1e-9}}

    def fill(row):
        if row["iteration"] == 10 and row["peer"] == "n0":
            with pytest.raises(OSError, match="No space"):
                (small_disk / "filler").write_bytes(bytes(2 << 20))

    with pytest.raises(StorageError, match=r"cannot write .*No space left on device"):
        simulated(document, small_disk, on_metrics=fill)
    (small_disk / "filler").unlink()
    assert simulated(document, small_disk)["iterations"] == 90
    # Iteration 10 has a row only if n0 ran it again, and not if it took it over from n1.
    rows = [row["iteration"] for row in metrics(small_disk / "n0") if row["iteration"] != 10]
    assert rows == [*range(10), *range(11, 91)]
    assert all(t.isfinite().all() for t in load_file(small_disk / "n0/model.safetensors").values())
