"""Users' own data links no devices until the topology states `privacy`."""

import pytest
import torch

import dasgd_node
from dasgd_node.topology.reading import parse_topology
from tests import problems
from tests.harness import ROOT, dasgd, ring, simulated, with_addresses, write_topology
from tests.node.test_checkpoints import interrupt

OWN = {"name": "csv", "path": "rows.csv", "target": "y"}


@pytest.mark.parametrize(
    "command",
    [
        ["node", "topology.yaml", "--id", "n0", "--out", "out"],
        ["deploy", "systemd", "topology.yaml"],
        ["check", "topology.yaml", "--connect", "--id", "n0"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_for_real_devices_explains_the_choice_and_writes_nothing(tmp_path, command):
    path = write_topology(tmp_path, with_addresses(ring(2, data=OWN, privacy=None)))
    result = dasgd(*command, cwd=tmp_path)
    assert result.returncode == 2
    assert "privacy: trusted" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_join_refuses_own_data_even_if_the_topology_names_a_public_set():
    rows = torch.ones(9, 4), torch.ones(9)
    with pytest.raises(dasgd_node.InputError, match="must state `privacy`"):
        dasgd_node.join("linear", rows, id="n0", topology=ring(2, privacy=None))


def test_one_peer_with_its_own_data_is_enough_to_need_the_key():
    peers = [{"id": "a"}, {"id": "b", "data": OWN}]
    with pytest.raises(dasgd_node.InputError, match="must state `privacy`"):
        parse_topology(ring(peers=peers, privacy=None), ROOT).require_privacy_choice()


@pytest.mark.parametrize("document", [ring(1, data=OWN), ring(3)], ids=["alone", "public"])
def test_a_single_peer_and_public_data_need_no_key(document):
    assert parse_topology(document | {"privacy": None}, ROOT).require_privacy_choice() is None


def test_emulation_needs_no_key_and_its_run_resumes_with_one(tmp_path):
    document = ring(2, **problems.line(batch_size=8, iterations=20))
    interrupt(document | {"privacy": None}, tmp_path, 5)
    assert simulated(document | {"privacy": "Trusted"}, tmp_path)["iterations"] == 20
