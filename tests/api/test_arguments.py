"""A call's keywords are the schema's keys."""

import pytest

from dasgd_node import InputError
from dasgd_node.api.arguments import build_topology
from dasgd_node.topology.schema import Topology
from dasgd_node.topology.settings import Network, Training
from tests.harness import ring

KEYS = [*Topology.model_fields, *Training.model_fields, *Network.model_fields]


def built(base=None, **settings):
    return build_topology(base or ring(3), None, None, {}, settings)


@pytest.mark.parametrize("key", KEYS)
def test_every_key_of_the_schema_is_a_keyword(key):
    plain = built().model_dump(mode="json")
    stated = built().model_dump(mode="json", exclude_defaults=True)
    value = (stated | plain["training"] | plain["network"]).get(key, {} if plain.get(key) else None)
    assert built(**{key: value}).model_dump(mode="json") == plain


def test_no_keyword_stands_for_two_keys():
    assert len({*KEYS, "target"}) == len(KEYS) + 1


def test_a_keyword_reaches_its_section():
    topology = built(pace="fixed", linger=3)
    assert (topology.training.pace, topology.network.linger) == ("fixed", 3)


def test_a_key_overrides_its_section_which_overrides_the_topology():
    base = ring(3, training={"seed": 1, "epochs": 1, "l2": 1})
    training = built(base, l2=3, training={"epochs": 2, "l2": 2}).training
    assert (training.seed, training.epochs, training.l2) == (1, 2, 3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pase": "fixed"}, "unknown setting 'pase'; did you mean 'pace'"),
        ({"training": {"epoks": 1}}, "did you mean 'epochs'"),
        ({"training": 3}, "`training` must be a dict"),
        ({"data": [1, 2]}, "give the samples as `datasets`"),
        ({"epochs": print}, "training.epochs"),
    ],
)
def test_a_bad_keyword_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        built(**settings)
