import json

import jsonschema
import pytest
import yaml

from dasgd_node.errors import InputError
from dasgd_node.topology.json_schema import json_schema
from dasgd_node.topology.reading import load_topology
from tests.harness import ROOT, ring, write_topology

CLEAN = """\
peers:
  - {id: a}
  - {id: b}
edges:
  - {between: [a, b], weight: 0.3}
model: {name: mlp}
data: {name: digits, partition: by-class}
algorithm: {name: paper, tau: 1e-9}
training: {batch_size: full}
"""


def read(tmp_path, content):
    path = tmp_path / "topology.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_topology(path)


def edges(*listed):
    return [{"between": [f"n{a}", f"n{b}"], "weight": weight} for a, b, weight in listed]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# Our network\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("peers", "Peers").replace("mlp", "MLP").replace("full", "Full"),
        CLEAN.replace("batch_size", "Batch-Size").replace("0.3", "'.30'"),
        CLEAN.replace("{name: mlp}", "mlp") + "network:\n",
        json.dumps(yaml.safe_load(CLEAN)),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    assert read(tmp_path, content).model_dump() == read(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Our network\n" + CLEAN, "start a title with #"),
        (CLEAN.replace("  - {id: a}", "\t- {id: a}"), "line 2: YAML allows no tabs"),
        (CLEAN.replace("0.3", "0,3"), "write decimals with a point"),
        (CLEAN + "model: mlp\n", "line 10: 'model' is given twice"),
        (CLEAN + "Model: mlp\n", "'model' is given twice"),
        (CLEAN.replace("{id: a}", "!!python/name:os.getcwd"), "could not determine a constructor"),
        (CLEAN.replace("mlp", "caf\xe9").encode("cp1252"), "not UTF-8"),
        ("", "must hold the keys"),
        ("peers: " + "[" * 5000, "nests deeper"),
        ("peers: &loop [*loop]", "nests deeper"),
        ("#" * (2 << 20), "larger than the 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (ring(trainig={}), "unknown key 'trainig'; did you mean 'training'"),
        (ring(training={"epoks": 3}), "training: unknown key 'epoks'; did you mean 'epochs'"),
        (ring(graph="rign"), "graph.name: unknown value 'rign'; did you mean 'ring'"),
        (ring(algorithm={"name": "paper", "beta": 1}), "algorithm.beta: should be greater than 1"),
        (ring(algorithm={"mixing_rounds": 3}), "use `name: paper`"),
        (ring(training={"batch_size": 0}), "training.batch_size: '0' is not a positive"),
        (ring(peers=["a", "A"]), "two have the id 'a'"),
        (ring(peers=["../up"]), r"peers\[0\].id"),
        (ring(peers=[{"id": "a", "address": "pi"}]), r"peers\[0\].address: 'pi' is not host:port"),
        (ring(model=None), "model: is missing"),
        (ring(graph=None), "either `graph`"),
        (ring(graph="torus"), "5 peers do not fill a torus"),
        (ring(graph={"name": "random-regular", "degree": 3}), "degree must be"),
        (ring(network={"quorum": 6}), "at most the 5 peers"),
        (ring(2, edges=edges((0, 1, 0.3), (1, 0, 0.4))), "must be symmetric"),
        (ring(3, edges=edges((0, 1, 0.6), (0, 2, 0.6))), "at n0 sum to 1.2.*doubly stochastic"),
        (ring(3, edges=edges((0, 1, 0.3))), "not connected.*n2; add an edge"),
        (ring(2, edges=edges((0, 1, 1))), "rho is 1.*lower the weights"),
        (ring(2, edges=edges((0, 1, -0.1))), r"edges\[0\].weight: should be greater than 0"),
        (ring(2, edges=edges((0, 7, 0.3))), "'n7' is not a peer"),
        (ring(2, edges=edges((0, 0, 0.3))), "own weight"),
        (ring(3, edges=edges((0, 1, 0.3), (1, 2, None))), "weigh every edge or none"),
    ],
)
def test_a_wrong_topology_names_the_field_and_the_mend(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        load_topology(write_topology(tmp_path, document))


def test_ids_that_yaml_would_take_for_other_things_stay_as_typed(tmp_path):
    topology = read(tmp_path, "peers: [no, 010, 2027-01-02]\ngraph: ring\nmodel: mlp\ndata: digits")
    assert topology.ids == ["no", "010", "2027-01-02"]


def test_the_paper_ring_has_the_papers_weights_and_passes_the_editor_schema():
    path = ROOT / "deploy" / "paper-ring.yaml"
    assert load_topology(path).weights.matrix()[0] == pytest.approx([0.4, 0.3, 0, 0, 0.3])
    jsonschema.validate(yaml.safe_load(path.read_text()), json_schema())
    jsonschema.validate(ring(), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(ring(training={"epoks": 3}), json_schema())
