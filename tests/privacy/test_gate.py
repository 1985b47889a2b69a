"""What crosses a link under privacy, and what the members' sum comes to."""

import numpy as np
import pytest
import torch
from scipy import stats

from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.errors import InputError
from dasgd_node.optim.sharding import Shard, model_pieces
from dasgd_node.privacy.accountant import Release
from dasgd_node.privacy.budget import Allocation, Budget, Spending
from dasgd_node.privacy.gate import Fact
from dasgd_node.privacy.masks import Masks, secret_normal
from dasgd_node.privacy.plan import Plan
from dasgd_node.privacy.private_gate import PUBLIC, PrivateGate
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.settings import Privacy
from dasgd_node.transport.group import Group
from dasgd_node.transport.tls import Identity
from tests.collectives.test_sum import at_every_peer
from tests.harness import ROOT, ring

# The noise is the operating system's, so a test of a distribution must almost never fail.
UNLIKELY = 1e-7
VALUES, SIGMA = 64_000, 3.0
PLAN = Plan(steps=3, rate=0.1, sigma=SIGMA, stepsize=0.01)
ALLOCATION = Allocation(training=PLAN, scores_sigma=5, scores_held_out=False, most_people=1000)


def graph(count, name="ring"):
    return parse_topology(ring(count, graph=name), ROOT).weights


def budget(colluders=1, save=lambda spending: None):
    made = Budget(Privacy(epsilon=3, colluders=colluders), Spending(), save)
    made.admit(ALLOCATION)
    return made


def noisy_step(gate, gradient, x=None):
    """The members' noisy sum of one planned step."""
    g = gradient.clone()
    pieces = model_pieces("g", g, [Shard(0, (len(g),), None)], gate)
    gate.noisy_gradients(pieces, torch.zeros(1) if x is None else x)
    return g * len(gate.members)


@pytest.fixture
def sent(monkeypatch):
    """The parcels of gradients that each peer sent."""
    parcels, send = {}, Group.send

    def noted(group, peers, tag, data):
        if tag == "gradients":
            parcels.setdefault(group.me, []).append(data.copy())
        send(group, peers, tag, data)

    monkeypatch.setattr(Group, "send", noted)
    return parcels


def test_secret_noise_is_standard_normal_and_ignores_every_seed():
    draws = []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0)
        draws.append(secret_normal(VALUES))
    assert stats.kstest(draws[0].numpy(), "norm").pvalue > UNLIKELY
    assert stats.pearsonr(*draws).pvalue > UNLIKELY


@pytest.mark.parametrize("name", ["ring", "star"])
def test_what_crosses_a_link_before_the_sum_is_uniform_and_never_repeats(sent, name):
    gradient = torch.linspace(-500, 500, VALUES)

    def work(group, index):
        gate = PrivateGate(group, budget(), None)
        return [noisy_step(gate, gradient) for _ in range(2)]

    at_every_peer(graph(5, name), work)
    for peer in ("n1", "n2", "n3", "n4"):
        # Each step is one parcel towards the owner, and then one to pass its answer on.
        first, second = (parcel.view("<i4") for parcel in sent[peer][::2])
        for integers in (first, second - first):
            assert stats.chisquare(np.bincount(integers.view(np.uint8))).pvalue > UNLIKELY
            assert stats.kstest(integers / 2**32 + 0.5, "uniform").pvalue > UNLIKELY
            assert stats.pearsonr(integers / 2**32, gradient).pvalue > UNLIKELY


@pytest.mark.parametrize(("count", "colluders"), [(1, 1), (2, 1), (5, 1), (5, 3), (5, 9), (12, 1)])
def test_those_who_do_not_collude_add_the_whole_variance(count, colluders):
    torch.manual_seed(0)
    gradients = 100 * torch.randn(count, VALUES)

    def work(group, index):
        return noisy_step(PrivateGate(group, budget(colluders), None), gradients[index])

    sums, _ = at_every_peer(graph(count), work)
    assert all(torch.equal(total, sums[0]) for total in sums)
    promised = SIGMA * (count / max(count - colluders, 1)) ** 0.5
    noise = (sums[0] - gradients.sum(0)).numpy() / promised
    assert noise.std() == pytest.approx(1, abs=0.016)
    assert stats.kstest(noise, "norm").pvalue > UNLIKELY


def test_masks_do_not_cancel_if_one_member_was_given_another_x():
    def work(group, index):
        gate = PrivateGate(group, budget(), None)
        return noisy_step(gate, torch.zeros(VALUES), x=torch.tensor([float(index == 2)]))

    sums, _ = at_every_peer(graph(3), work)
    assert sums[0].std() > 100 * SIGMA


def test_each_of_many_members_masks_with_more_peers_than_may_collude():
    partners, _ = at_every_peer(graph(24), lambda group, _: len(Masks(group, 11, None)._secrets))
    assert set(partners) == {12}


@pytest.mark.parametrize("flaw", [None, "another authority", "another peer's key"])
def test_a_masking_key_counts_only_if_its_own_peer_signed_it(tmp_path, flaw):
    ids = list((weights := graph(3)).rows)
    for folder in ("ours", "foreign"):
        make_certificates(tmp_path / folder, ids)
    identities = [Identity.load(tmp_path / "ours", peer) for peer in ids]
    if flaw == "another authority":
        identities[2] = Identity.load(tmp_path / "foreign", "n2")
    elif flaw:
        identities[2] = identities[1]

    def work(group, index):
        try:
            return len(Masks(group, 1, identities[index])._secrets)
        except InputError as error:
            return str(error)

    found, _ = at_every_peer(weights, work)
    assert "key of n2 cannot be trusted" in found[0] if flaw else found == (2, 2, 2)


@pytest.mark.parametrize("fact", sorted(set(Fact) - PUBLIC, key=str))
def test_no_other_fact_than_the_public_ones_leaves_without_noise(fact):
    gate = PrivateGate(Group.alone("me"), budget(), None)
    calls = [
        lambda: gate.share(fact, 1, int),
        lambda: gate.pool(fact, 1, int, max),
        lambda: gate.broadcast(fact, ["me"], bytes, print),
        lambda: gate.mean(fact, [], {}),
        lambda: gate.gossip(fact, None, torch.ones(1)),
    ]
    for call in calls:
        with pytest.raises(InputError, match="a device does not tell"):
            call()


def test_a_step_that_cannot_be_recorded_is_not_sent(sent):
    def full_disk(spending):
        raise OSError

    def work(group, index):
        with pytest.raises(OSError):
            noisy_step(PrivateGate(group, budget(save=full_disk), None), torch.ones(9))

    at_every_peer(graph(2), work)
    assert not sent


def test_a_device_refuses_steps_past_the_plan_and_a_plan_past_the_budget():
    gate = PrivateGate(Group.alone("me"), budget(), None)
    for _ in range(PLAN.steps):
        noisy_step(gate, torch.ones(9))
    with pytest.raises(InputError, match="cannot afford to go on"):
        noisy_step(gate, torch.ones(9))
    greedy = ALLOCATION.model_copy(update={"training": Plan(100, 0.5, 1.0, 0.01)})
    with pytest.raises(InputError, match="cannot afford to go on"):
        budget().admit(greedy)


def test_a_word_that_one_person_holds_is_not_released_and_a_common_one_is():
    counts = {f"name {number}": 1 for number in range(10)} | {"common": 60}
    gate = PrivateGate(Group.alone("me"), budget(), None)
    assert gate.frequent(Fact.CLASSES, counts, share=0.1) == ["common"]


def test_held_out_scores_share_the_training_budget_only_within_one_run():
    training = Spending(training=(Release(sigma=SIGMA, rate=0.1, count=300),))
    both = training.plus(held_out_scores=0.05)
    assert (
        both.epsilon(1e-5) == training.epsilon(1e-5) < training.plus(test_scores=0.05).epsilon(1e-5)
    )
    assert training.epsilon(1e-5, [both]) > training.epsilon(1e-5, [training]) > both.epsilon(1e-5)
