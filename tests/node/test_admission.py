"""Peers that come and go, and peers with no data, over the in-memory transport."""

import shutil
import threading

import numpy as np
import pytest
from torch import nn

from dasgd_node.errors import InputError, Interrupted, NetworkError, StorageError
from dasgd_node.objective.task import Given
from dasgd_node.report.runs import load_run
from tests import problems
from tests.changes import ChangingLineNetwork, relayed
from tests.faults import QUICK, LineNetwork
from tests.harness import metrics, ring, simulated, summary
from tests.schedules import play_changes, play_default_changes, play_private_changes

UNDER_WAY = [(0, "until", "training")]


def line(count, **network):
    return ring(count, network=QUICK | network, **problems.line())


@pytest.mark.parametrize(
    ("play", "seed"),
    [
        *((play_changes, seed) for seed in range(4)),
        (play_default_changes, 0),
        (play_private_changes, 0),
    ],
)
def test_a_random_schedule_with_changes_of_peers_keeps_every_promise(tmp_path, play, seed):
    assert play(seed, tmp_path).signed


def test_a_change_that_only_the_smaller_part_of_a_split_hears_counts_once_they_merge(tmp_path):
    events = [(40, "split", "n0", "n1"), (20, "apply", "n0", ["n5"], ["n3"]), (60, "merge")]
    network = ChangingLineNetwork(line(5, linger=5), tmp_path, UNDER_WAY + events).run()
    told = summary(tmp_path / "n5")
    assert (told["missing"], told["removed"]) == ([], ["n3"])
    assert 0 < told["took_part"]["n5"]["iterations"] < told["iterations"]
    assert network.distance_to_optimum("n5") < 1e-6
    assert len(network.models()) == 1
    assert str(network.errors.pop("n3")) == "n3 has been removed from the network"
    assert not network.errors
    assert list(load_run(tmp_path).weights) == ["n0", "n1", "n2", "n4", "n5"]


def test_newcomers_that_never_come_do_not_cost_the_run_its_quorum(tmp_path):
    absent = ["n2", "n3", "n4"]
    events = [(10, "apply", "n0", absent), *((0, "kill", peer) for peer in absent)]
    document = line(2) | {"graph": "complete"}
    network = ChangingLineNetwork(document, tmp_path, UNDER_WAY + events).run()
    assert summary(tmp_path / "n0")["missing"] == absent
    assert network.distance_to_optimum("n0") < 1e-6


def test_a_run_may_start_with_a_quorum_and_the_rest_join_when_they_wake(tmp_path):
    class Late(LineNetwork):
        def start(self, peer, woken=False):
            if peer != "n2" or woken:
                super().start(peer)

        def after_commit(self, peer, replica):
            super().after_commit(peer, replica)
            if wakes and replica.state.progress.iteration == 3 and "n2" not in self.nodes:
                self.start("n2", woken=True)

    wakes = False
    strict = Late(line(3, start_timeout=0.5), tmp_path / "all").run()
    assert {type(error) for error in strict.errors.values()} == {NetworkError}

    wakes = True
    network = Late(line(3, start_timeout=0.5, start_with="quorum", linger=5), tmp_path).run()
    assert not network.errors
    assert [row["members"] for row in metrics(tmp_path / "n0")[:3]] == [2, 2, 2]
    assert summary(tmp_path / "n2")["missing"] == []
    assert network.distance_to_optimum("n2") < 1e-6


@pytest.mark.parametrize("algorithm", ["auto", "paper"])
def test_sites_behind_a_relay_train_the_model_that_they_would_if_linked(tmp_path, algorithm):
    document = ring(3, graph="complete", **problems.line(algorithm, iterations=10))
    for name, layout in (("linked", {}), ("relayed", relayed(3, ["hub"]))):
        told = simulated(document | layout, tmp_path / name)
        assert list(told["took_part"]) == told["finished_peers"] == ["n0", "n1", "n2"]
    assert len({path.read_bytes() for path in tmp_path.glob("*/*/model.safetensors")}) == 1


def test_with_two_relays_the_loss_of_one_changes_nothing(tmp_path):
    document, models = line(3) | relayed(3, ["hub1", "hub2"]), set()
    for name, events in (("steady", []), ("lost", [*UNDER_WAY, (100, "kill", "hub1")])):
        network = LineNetwork(document, tmp_path / name, events).run()
        assert not network.errors
        assert {row["members"] for row in metrics(tmp_path / name / "n0")} == {3}
        assert summary(tmp_path / name / "hub2")["finished"]
        models |= network.models()
    assert "the link to hub1 is down" in (tmp_path / "lost" / "n0" / "events.jsonl").read_text()
    assert len(models) == 1


def test_a_relay_counts_towards_no_quorum(tmp_path):
    document = line(3, rejoin_timeout=0.3) | relayed(3, ["hub1", "hub2"])
    events = [*UNDER_WAY, (50, "kill", "n1"), (0, "kill", "n2")]
    assert isinstance(LineNetwork(document, tmp_path, events).run().errors["n0"], NetworkError)


def paused(document, out, **options):
    leaving = threading.Event()
    with pytest.raises(Interrupted):
        simulated(document, out, leaving=leaving, on_metrics=lambda _: leaving.set(), **options)


def table(path, seed, header="size,colour,label", scale=1, labels=("big", "small"), colours="rg"):
    draw = np.random.default_rng(seed)
    rows = [
        f"{size * scale:.4f},{draw.choice(list(colours))},{labels[int(size < 10)]}"
        for size in draw.normal(10, 2, 300)
    ]
    path.write_text("\n".join([header, *rows]))


def tables(*ids, **sections):
    peers = [{"id": peer, "data": {"path": f"{peer}.csv"}} for peer in ids]
    data = {"name": "csv", "target": "label"}
    return ring(peers=peers, training={"iterations": 30}, **{"data": data} | sections)


def test_a_newcomer_is_told_how_its_data_does_not_fit(tmp_path, caplog):
    table(tmp_path / "a.csv", 0), table(tmp_path / "b.csv", 1)
    paused(tables("a", "b"), tmp_path / "out", folder=tmp_path)
    for how, told in (
        ({"header": "length,colour,label"}, r"c\.csv lacks the columns size"),
        ({"scale": 1000}, "'size' is about 1,000 times larger here than in the run"),
        ({"labels": ("big", "tiny")}, "the class 'tiny', which the run began without"),
    ):
        table(tmp_path / "c.csv", 2, **how)
        with pytest.raises(InputError, match=f"c: its data does not fit the run.*{told}"):
            simulated(tables("a", "b", "c"), tmp_path / "out", folder=tmp_path)

    table(tmp_path / "c.csv", 2, colours="xy")
    ended = simulated(tables("c", "a", "b"), tmp_path / "out", folder=tmp_path)
    assert "'colour' has categories that the run does not know in 100%" in caplog.text
    assert ended["took_part"]["c"]["samples"] == 300
    assert len({path.read_bytes() for path in tmp_path.glob("out/*/model.json")}) == 1


@pytest.mark.parametrize("name", ["file", pytest.param("set", marks=pytest.mark.long)])
def test_under_privacy_a_newcomer_may_not_hold_the_people_of_another_site(tmp_path, name):
    table(tmp_path / "all.csv", 0)
    data = {"name": "csv", "target": "label", "path": "all.csv", "classes": ["big", "small"]}
    data, told = (data, "split one file") if name == "file" else ("digits", "the shares overlap")
    sections = {"data": data, "privacy": {"epsilon": 3}, "training": {"iterations": 30}}
    paused(ring(2, **sections), tmp_path / "out", folder=tmp_path)
    with pytest.raises(InputError, match=f"n2: .*{told}"):
        simulated(ring(3, **sections), tmp_path / "out", folder=tmp_path)


@pytest.mark.parametrize("wiped", [False, True])
def test_a_site_keeps_its_share_of_the_data_when_its_place_in_the_file_changes(tmp_path, wiped):
    paused(document := ring(4, **problems.line()), tmp_path)
    if wiped:
        shutil.rmtree(tmp_path / "n3")
    simulated(document | {"peers": document["peers"][1:]}, tmp_path)
    assert LineNetwork(document, tmp_path).distance_to_optimum("n3") < 1e-6
    assert summary(tmp_path / "n3")["removed"] == ["n0"]


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_a_layer_of_another_width_is_named_in_the_users_terms(tmp_path, norm):
    def of_width(width):
        return lambda _: Given(nn.Sequential(nn.Linear(8, width), norm(width), nn.Linear(width, 3)))

    paused(document := ring(1, **problems.blobs()), tmp_path, given=of_width(16))
    with pytest.raises(StorageError, match=r"is of another model.*given another size") as caught:
        simulated(document, tmp_path, given=of_width(32))
    assert "anchor" not in str(caught.value)
    assert "'1.running_mean' is [16]" in str(caught.value) or norm is nn.Identity
