"""Under privacy, peers agree on their data through noisy sums and public facts alone."""

import json
import os

import numpy as np
import pytest
import torch
from torch import nn

from dasgd_node.data.card import Card
from dasgd_node.data.datasets import given_source
from dasgd_node.data.moments import LIMIT, noisy_scales
from dasgd_node.data.new_inputs import new_inputs
from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.people import People
from dasgd_node.data.targets import _without_a_phantom
from dasgd_node.errors import InputError
from dasgd_node.objective.task import Given
from tests.data.sites import (
    SIGMA,
    Members,
    ThreadGate,
    agreed,
    network,
    patients,
    privately,
    write_csv,
    write_image,
)
from tests.data.test_people import visits, whole_people
from tests.data.test_tables import CSV, adding
from tests.harness import ring

COLUMNS = {
    "years": lambda r, n: r.randint(1990, 2021, n).astype(float),
    "prices": lambda r, n: r.lognormal(12, 0.5, n),
    "tiny": lambda r, n: r.normal(1e-4, 2e-5, n),
    "centred": lambda r, n: r.normal(0, 300, n),
    "negative": lambda r, n: r.normal(-73.9, 0.05, n),
    "seconds": lambda r, n: r.normal(1.7e9, 1e4, n),
    "flag": lambda r, n: (r.rand(n) < 0.4).astype(float),
    "one or two": lambda r, n: r.randint(1, 3, n).astype(float),
    "often zero": lambda r, n: r.gamma(4, 50, n) * (r.rand(n) < 0.6),
    "often missing": lambda r, n: np.where(r.rand(n) < 0.4, np.nan, r.normal(120, 15, n)),
}


def scales_of(columns, seed=0):
    rows = len(columns[0])
    gate = ThreadGate(Members(["a"], SIGMA, seed), "a")
    counter = NoisyCounter(gate, np.arange(rows), People.one_a_row(rows), rows)
    return noisy_scales(counter, columns, 0.19)


def errors(columns, scales):
    """The means' in deviations, and the deviations' in powers of two."""
    means, deviations = np.array([(s.mean, s.deviation) for s in scales]).T
    spread = np.nanstd(columns, 1)
    return abs(means - np.nanmean(columns, 1)) / spread, abs(np.log2(deviations / spread))


def private_sites(folder, *tables, options=None, **keys):
    paths = [write_csv(folder / f"{place}.csv", rows) for place, rows in enumerate(tables)]
    return privately(network(paths, CSV | keys), folder, **options or {})


def rows_in(people):
    return sorted(np.concatenate(people).tolist())


def test_thirty_columns_of_any_size_are_scaled_from_500_people():
    random = np.random.RandomState(0)
    columns = [make(random, 500) for make in COLUMNS.values() for _ in range(3)]
    shifts, factors = errors(columns, scales_of(columns))
    assert np.median(shifts) < 0.25 and np.median(factors) < 0.4
    assert np.quantile(shifts, 0.9) < 1 and np.quantile(factors, 0.9) < 1.5


def test_many_people_give_nearly_exact_scales_and_show_the_gaps():
    random = np.random.RandomState(0)
    columns = [make(random, 20_000) for make in COLUMNS.values()]
    shifts, factors = errors(columns, scales := scales_of(columns))
    assert shifts.max() < 0.1 and factors.max() < 0.2
    assert [scale.gaps > 0 for scale in scales] == [name == "often missing" for name in COLUMNS]


def test_close_values_are_found_at_either_end_of_a_power_of_two():
    random = np.random.RandomState(0)
    columns = [random.normal(mean, 0.05, 300) for mean in np.linspace(11.5, 22.5, 6)]
    for seed in range(5):
        shifts, factors = errors(columns, scales_of(columns, seed))
        assert shifts.max() < 1 and factors.max() < 1.5


def test_a_few_wild_cells_and_a_constant_column_do_no_harm():
    values = np.random.RandomState(0).normal(50, 10, 2000)
    values[:5] = 1e90, -1e12, -999_999, 1e12, 1e-300
    wild, constant, zero = scales_of([values, np.full(2000, 7.0), np.zeros(2000)])
    assert (wild.mean, wild.deviation) == pytest.approx((50, 10), abs=1.5)
    assert abs(7 - constant.mean) < constant.deviation and abs(zero.mean) < zero.deviation


@pytest.mark.parametrize("outcome", [lambda n: ("benign", "malignant")[n % 2], lambda n: n + 0.5])
def test_one_person_moves_no_sum_by_more_than_one_and_no_exact_fact_but_sizes(tmp_path, outcome):
    """The second run is handed the first one's answers, so both put the same questions."""
    rows = visits(400, patient_id=lambda n: n, outcome=outcome, year=lambda n: 2000 + n % 9)
    odd = {"patient_id": 999, "age": 1e9, "dose": "", "ward": "Secret", "year": 2004}
    extra = [rows[0] | odd | {"outcome": outcome(n // 30)} for n in range(40)]
    # Sizes are public, so the person's place is taken by one whose rows count for nothing.
    first = private_sites(tmp_path, rows + extra)
    answers, exact = iter(first.members.answers), ThreadGate.noisy_sum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ThreadGate, "noisy_sum", lambda *a: (exact(*a), next(answers))[1])
        weights = People.row_weights.func
        patch.setattr(People, "row_weights", property(lambda p: weights(p) * (p.of_row < 400)))
        others = [row | {"age": 3, "dose": 5.5, "ward": "icu"} for row in extra]
        second = private_sites(tmp_path, rows + others)
    pairs = zip(first.members.sums, second.members.sums, strict=True)
    moves = [np.linalg.norm(with_them - without) for with_them, without in pairs]
    assert len(moves) >= 5 and 0.9 < max(moves) <= 1 + 1e-9
    assert first.sent == second.sent and first.spec == second.spec


def test_few_people_spend_at_most_three_tenths_and_many_spend_little(tmp_path):
    few = private_sites(tmp_path, adding(patients(200, 0), outcome=lambda n: n + 0.5))
    many = private_sites(tmp_path, patients(30_000, 0))
    assert sum(few.members.shares) <= 0.3 + 1e-9 and sum(many.members.shares) < 0.1
    assert many.classes == ["Home", "Stay", "Transfer"]


def test_no_category_leaves_and_predictions_encode_rows_as_training_did(tmp_path):
    rows = patients(900, 0)
    rows[0] |= {"ward": "Secretville", "age": 1e9}
    both = private_sites(tmp_path, rows, patients(900, 1))
    exported = both.tasks[1].exports(both.spec)["model.json"]
    for word in ("secret", "east", "icu"):
        assert word not in (both.sent + exported.decode() + both.spec.model_dump_json()).lower()
    inputs = both.everything()[0]
    assert inputs[0, 0] == LIMIT
    slots = {(row["ward"], int(x[2:].argmax())) for row, x in zip(rows, inputs, strict=True)}
    assert len(slots) == len({slot for _, slot in slots}) == 4
    (tmp_path / "model.json").write_bytes(exported)
    again = new_inputs(Card.read(tmp_path), rows[:50], None).examples
    assert json.loads(exported)["format"] == 2
    assert torch.equal(again.take(np.arange(50), False)[0], inputs[:50])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ((0, 1, 2), ["0", "1", "2"]),
        (("Yes", "No"), ["No", "Yes"]),
        (("M", "B"), ["B", "M"]),
        (("benign", "Malignant"), ["benign", "Malignant"]),
        ((2019, 2020), ["2019", "2020"]),
        (("a" * 45, "b" * 45), ["a" * 45, "b" * 45]),
        (range(100), None),
        ((0.5, 1.5), None),
    ],
)
def test_the_task_and_its_classes_are_found(tmp_path, labels, classes):
    tables = [adding(patients(200, s), outcome=lambda n: labels[n % len(labels)]) for s in range(2)]
    assert private_sites(tmp_path, *tables).classes == classes


def test_a_class_of_one_person_is_not_named_or_used_and_still_counts_in_the_size(tmp_path):
    rows = adding(patients(400, 0), outcome=lambda n: "Secretitis" if n == 7 else "MB"[n % 2])
    write_csv(tmp_path / "test.csv", rows[:10])
    one = private_sites(tmp_path, rows, test="test.csv")
    assert one.classes == ["B", "M"] and "secret" not in one.sent.lower()
    assert one.spec.samples == one.spec.people == {"n0": 400}
    assert one.spec.held_out_share == {"n0": 0}
    assert rows_in(one.samples().secret_sample(1)) == [n for n in range(400) if n != 7]
    assert rows_in(one.samples().scored_people()) == [0, 1, 2, 3, 4, 5, 6, 8, 9]


def test_declared_classes_cost_nothing_and_are_asked_for_where_people_are_few(tmp_path):
    with pytest.raises(InputError, match=r"list the classes under data\.classes"):
        private_sites(tmp_path, patients(30, 0))
    classes = ["Transfer", "Stay", "Home"]
    one = private_sites(tmp_path, patients(30, 0), classes=classes)
    assert one.classes == classes and sum(one.members.shares) <= 0.19
    with pytest.raises(InputError, match=r"'Home', which data\.classes does not list"):
        agreed(network(["0.csv"], CSV | {"classes": classes[:2]}), tmp_path)


def test_a_regression_gets_the_scale_of_its_target(tmp_path):
    prices = np.random.RandomState(0).normal(3e5, 4e4, 400)
    spec = private_sites(tmp_path, adding(patients(400, 0), outcome=prices.__getitem__)).spec
    assert [*spec.target_mean, spec.target_scale] == pytest.approx([3e5, 4e4], abs=6e3)


def test_who_is_held_out_depends_on_the_secret_and_on_nobody_else(tmp_path):
    rows = visits(400, patient_id=lambda n: n, outcome=lambda n: n % 2)

    def held(rows, secret):
        one = private_sites(tmp_path, rows, options={"secret": secret})
        assert one.spec.held_out_share == {"n0": 0.1}
        scored, trained = one.samples().scored_people(), one.samples().secret_sample(1)
        assert all(whole_people(person) and len(person) == 6 for person in scored + trained)
        assert rows_in(scored + trained) == list(range(len(rows)))
        return {rows[person[0]]["patient_id"] for person in scored}

    everyone = held(rows, b"one")
    assert 25 < len(everyone) < 55
    assert held(rows[600:], b"one") == {person for person in everyone if person >= 100}
    assert len(held(rows, b"two") & everyone) < 15


def test_a_secret_sample_is_poisson_and_comes_from_the_operating_system(tmp_path, monkeypatch):
    one = privately(ring(1, data={"name": "digits", "augment": "crop"}), tmp_path)
    samples, rows = one.samples(), np.arange(32)
    assert one.members.shares == [] and one.spec.outputs == 10
    assert rows_in(samples.secret_sample(0.5)) != rows_in(samples.secret_sample(0.5))
    assert not torch.equal(samples.fetch(rows).args[0], samples.fetch(rows).args[0])
    assert torch.equal(samples.fetch_scored(rows).args[0], one.everything(0, "test")[0][:32])
    monkeypatch.setattr(os, "urandom", np.random.RandomState(0).bytes)
    sizes = [len(samples.secret_sample(0.1)) for _ in range(1000)]
    assert np.mean(sizes) == pytest.approx(143.8, abs=1.5)
    assert np.var(sizes) == pytest.approx(143.8 * 0.9, rel=0.15)


@pytest.mark.parametrize(
    ("partition", "emulated"), [(None, True), ("iid", False), ("paper", True), ("by-class", False)]
)
def test_peers_that_split_a_file_count_each_person_once(tmp_path, partition, emulated):
    rows = visits(600, patient_id=lambda n: n, outcome=lambda n: n % 3)
    document = ring(3, data=CSV | {"path": "all.csv", "partition": partition})

    def shards(rows):
        write_csv(tmp_path / "all.csv", rows)
        three = privately(document, tmp_path, emulated=emulated)
        assert three.members.sums[0].sum() == pytest.approx(len(rows) / 6)
        return [set(data.identities.group.tolist()) for data in three.data]

    whole, fewer = shards(rows), shards(rows[60:])
    assert sum(map(len, whole)) == len(set.union(*whole)) == 600
    assert all(part <= shard for part, shard in zip(fewer, whole, strict=True))


def test_real_devices_keep_their_own_file_whatever_its_name(tmp_path):
    write_csv(tmp_path / "data.csv", patients(900, 0))
    two = privately(ring(2, data=CSV | {"path": "data.csv"}), tmp_path)
    assert two.spec.samples == {"n0": 900, "n1": 900}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"limit": 100}, "data.limit cannot be private"),
        ({"partition": "dirichlet", "target": "dose"}, "cannot split a regression"),
        ({"test": "all.csv"}, "is what it trains on"),
    ],
)
def test_what_cannot_be_private_is_refused(tmp_path, keys, message):
    write_csv(tmp_path / "all.csv", patients(900, 0))
    with pytest.raises(InputError, match=message):
        privately(ring(2, data=CSV | {"path": "all.csv"} | keys), tmp_path)


@pytest.mark.parametrize("shape", [(3,), (6, 6, 3), (1100,)])
def test_arrays_are_scaled_by_feature_by_channel_or_all_alike(tmp_path, shape):
    x = np.random.RandomState(0).normal(500, 20, (600, *shape))
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(600) % 2 * 2)
    one = privately(network(["a.npz"], {"name": "npz"}), tmp_path)
    inputs = one.everything()[0]
    assert one.classes == ["0", "1", "2"]
    assert [inputs.mean(), inputs.std()] == pytest.approx([0, 1], abs=0.15)


def test_the_size_of_pictures_is_not_told(tmp_path):
    for n in range(240):
        write_image(tmp_path / "all" / ("cat", "dog")[n % 2] / f"{n}.png", (n, 0, 0), (17, 19))
    one = privately(network(["all"], {"name": "image-folder"}), tmp_path)
    assert one.classes == ["cat", "dog"] and one.spec.shape == [3, 32, 32]
    assert "17" not in one.sent


def test_a_datasets_largest_label_does_not_size_the_model(tmp_path):
    pairs = [(torch.full((2,), float(n)), 57 if n == 3 else n % 3) for n in range(300)]

    def negotiated(model=None, **keys):
        document = ring(1, data={"name": "given"} | keys)
        return privately(document, tmp_path, given=[Given(model, given_source(pairs))])

    counted = negotiated()
    used = counted.samples().secret_sample(1) + counted.samples().scored_people()
    assert counted.spec.outputs == 3 and rows_in(used) == [n for n in range(300) if n != 3]
    declared, own = negotiated(classes=[0, 57]), negotiated(nn.Linear(2, 58))
    assert declared.spec.outputs == 58
    assert declared.members.shares == own.members.shares == []


@pytest.mark.parametrize(("common", "kept"), [(0.62, [0, 1]), (0.53, [0, 1, 2])])
def test_a_faint_class_counts_only_if_the_others_leave_room_for_it(common, kept):
    fractions = np.array([common, 0.37, 0.1])
    assert _without_a_phantom(np.arange(3), fractions, noise=0.02).tolist() == kept
