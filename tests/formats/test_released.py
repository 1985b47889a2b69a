"""Files that a release wrote, kept as they were. Every later release must open them."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import dasgd_node
from dasgd_node.transport.membership import SignedList
from dasgd_node.transport.revocation import read_revoked
from tests.harness import metrics, simulated

FORMATS = Path(__file__).parent
RELEASED = sorted(path.parent for path in FORMATS.glob("*/interrupted"))
ROWS = [{"size": 9.5, "colour": "red"}, {"size": 0.5, "colour": "blue"}]


@pytest.mark.parametrize("release", RELEASED, ids=lambda path: path.name)
def test_an_interrupted_run_resumes(tmp_path, release):
    out = shutil.copytree(release / "interrupted", tmp_path / "out")
    before, ran = metrics(out / "a"), []
    document = yaml.safe_load((release / "topology.yaml").read_text())
    simulated(document, out, on_metrics=ran.append, folder=release)
    assert ran[0]["iteration"] == before[-1]["iteration"] + 1
    assert metrics(out / "a")[: len(before)] == before
    assert dasgd_node.predict(out / "a", ROWS) == ["big", "small"]


@pytest.mark.parametrize("release", RELEASED, ids=lambda path: path.name)
def test_a_finished_run_predicts(release):
    assert dasgd_node.predict(release / "finished", ROWS) == ["big", "small"]


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("model-3/*")), ids=lambda path: path.name)
def test_every_kind_of_model_answers_as_it_did_in_its_own_release(stored):
    then = json.loads((stored / "answers.json").read_text())
    expected = [
        a if isinstance(a, str) else pytest.approx(a, rel=1e-5) for a in then["predictions"]
    ]
    assert dasgd_node.predict(stored, then["inputs"]) == expected


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("2-methods/*")), ids=lambda path: path.name)
def test_every_method_resumes_to_the_model_that_its_own_release_ended_with(tmp_path, stored):
    out = shutil.copytree(stored, tmp_path / "out")
    simulated(yaml.safe_load((stored / "topology.yaml").read_text()), out)
    expected = load_file(stored / "unbroken.safetensors")
    for name, tensor in load_file(out / "n0" / "model.safetensors").items():
        assert (tensor - expected[name]).abs().max() < 1e-9


def test_a_list_of_peers_and_its_revoked_keys_are_read():
    peers = SignedList.read((FORMATS / "peers-1" / "membership.json").read_bytes(), None).peers
    assert (peers.number, peers.layout.ids, peers.layout.sites) == (
        2,
        ["hub", "a", "b"],
        ["a", "b"],
    )
    assert (peers.removed, len(peers.revoked)) == (["c"], 1)
    assert read_revoked(FORMATS / "peers-1" / "revoked.json") == set(peers.revoked)
