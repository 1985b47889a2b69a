"""Peers with no data, and the ids that peers may have."""

from pathlib import Path

import pytest

from dasgd_node.errors import InputError
from dasgd_node.topology.reading import parse_topology
from tests.harness import ring

SITES = [{"id": name, "listen": False} for name in "abc"]


def parsed(**sections):
    return parse_topology(ring(**sections), Path())


@pytest.mark.parametrize("none", ["none", "None", " NONE "])
def test_a_star_has_every_relay_for_a_centre_and_w_only_the_sites(none):
    hubs = [{"id": "hub1", "data": none}, {"id": "hub2", "data": none}]
    topology = parsed(peers=[hubs[0], *SITES, hubs[1]], graph="star")
    assert list(topology.links.rows["a"]) == ["hub1", "hub2"]
    assert topology.weights == parsed(peers=["a", "b", "c"], graph="complete").weights
    assert (topology.quorum, topology.seat("a")) == (2, (0, 3))


HUB = {"id": "hub", "data": "none"}


@pytest.mark.parametrize(
    ("sections", "told"),
    [
        ({"peers": [HUB]}, "at least one must hold data"),
        ({"peers": [HUB, *SITES]}, "as `graph: star` does"),
        ({"peers": [HUB, "a"], "network": {"quorum": 2}}, "at most the 1 peers that hold data"),
        ({"peers": [HUB, "a"], "edges": [{"between": ["hub", "a"], "weight": 0.5}]}, "weigh none"),
        ({"peers": [HUB, *(f"n{i}" for i in range(257))]}, "at most 256 sites"),
        ({"peers": ["_x"]}, "'_x' must begin with a letter or a digit"),
        ({"peers": ["-rf"]}, "'-rf' must begin with a letter or a digit"),
        ({"peers": ["zürich"]}, "the letters A to Z"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_rule_that_it_breaks(sections, told):
    with pytest.raises(InputError, match=told):
        parsed(**sections)
