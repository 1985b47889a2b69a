"""Sites that mean different things are stopped, and sites that merely differ are not."""

import numpy as np
import pytest

from dasgd_node.data.comparison import Profile
from dasgd_node.errors import InputError
from dasgd_node.objective.task import Given, Task
from dasgd_node.topology.reading import parse_topology
from tests.data.sites import agreed, network, patients, write_csv
from tests.data.test_private import private_sites
from tests.data.test_tables import CSV, adding, sites


def labelled(*label_sets, column="outcome", count=60):
    return [
        adding(patients(count, seed), **{column: lambda n, own=labels: own[n % len(own)]})
        for seed, labels in enumerate(label_sets)
    ]


def scaled(rows, column, factor):
    return [row | {column: row[column] * factor} for row in rows]


@pytest.mark.parametrize("other", [("N", "Y"), ("FALSE", "TRUE"), ("nein", "ja")])
@pytest.mark.parametrize("agree", [sites, private_sites])
def test_other_words_for_yes_and_no_are_the_same_classes(tmp_path, agree, other):
    three = agree(tmp_path, *labelled(other, ("no", "yes"), ("no", "yes"), count=300))
    assert len(three.classes) == 2 and (agree is private_sites or three.classes == ["no", "yes"])
    assert three.everything(0)[1].tolist() == three.everything(1)[1].tolist()


def test_categories_are_joined_too_unless_their_letters_are_mere_codes(tmp_path):
    both = sites(tmp_path, *labelled(("male", "female"), ("M", "F"), column="ward"))
    assert both.columns["ward"]["categories"] == ["female", "male"]
    assert both.everything(0)[0][:, 2:].tolist() == both.everything(1)[0][:, 2:].tolist()
    codes = sites(tmp_path, *labelled(("y", "n", "t", "f"), ("y", "n"), column="ward"))
    assert codes.columns["ward"]["categories"] == ["f", "n", "t", "y"]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [((0, 1), (1, 2)), ((0, 1), (-1, 1)), ((0, 1, 2), (1, 2, 3)), (("benign", "malignant"), "BM")],
)
def test_another_coding_of_the_target_is_refused_until_the_classes_are_listed(tmp_path, usual, odd):
    tables = labelled(usual, odd, usual)
    with pytest.raises(InputError, match=r"'outcome' holds .* at n1, but .* at n0, n2.*classes"):
        sites(tmp_path, *tables)
    every = sorted({*map(str, usual), *map(str, odd)})
    assert sites(tmp_path, *tables, classes=every).classes == every


@pytest.mark.parametrize(
    "label_sets",
    [
        [(0, 1), (1, 2), (0, 2)],
        [(0, 1), (1, 2), (0, 1, 2)],
        [(0, 1), (2, 3)],
        [(0,), (1,)],
        [("cat", "dog"), ("dog", "fish")],
        [("cat", "dog"), ("bird", "fish")],
    ],
)
def test_sites_may_lack_classes(tmp_path, label_sets):
    classes = sites(tmp_path, *labelled(*label_sets)).classes
    assert classes == sorted({str(label) for labels in label_sets for label in labels})


@pytest.mark.parametrize(("factor", "size"), [(39, "larger"), (1000, "larger"), (0.01, "smaller")])
def test_a_column_in_other_units_is_refused_until_it_is_accepted(tmp_path, factor, size):
    tables = patients(60, 0), scaled(patients(60, 1), "dose", factor), patients(60, 2)
    with pytest.raises(InputError, match=rf"'dose' is about .* times {size} at n1 .*data\.accept"):
        sites(tmp_path, *tables)
    assert "dose" in sites(tmp_path, *tables, accept=["dose"]).columns


def test_a_target_in_other_units_and_a_recoded_input_are_told_together(tmp_path):
    first, second = labelled((0, 1), (1, 2), column="sex")
    with pytest.raises(InputError, match=r"2 problems") as raised:
        sites(tmp_path, first, scaled(second, "dose", 1000), target="dose")
    assert "'sex' is coded 1 and 2 at n1, but 0 and 1 at n0" in str(raised.value)


SHAPES = {
    "centred": lambda r, n: r.normal(0, 1, n),
    "skewed": lambda r, n: r.lognormal(3, 1, n),
    "narrow": lambda r, n: r.normal(170, 9, n),
    "often zero": lambda r, n: r.gamma(2, 50, n) * (r.rand(n) < 0.4),
}


def differ(one, other):
    first, second = (Profile.of(values, np.count_nonzero(values)) for values in (one, other))
    return bool(first and second and first.differs_from(second, "here", "there"))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_units_are_told_from_chance_shifts_and_spreads(shape):
    random = np.random.RandomState(0)
    for _ in range(100):
        usual = shape(random, 150)
        assert differ(39 * shape(random, 150), usual)
        assert not differ(shape(random, 12), usual)
        assert not differ(shape(random, 150) + 20 * usual.std(), usual)
        assert not differ(1.5 * shape(random, 150), usual)
        assert not differ(np.full(150, 5000.0), usual)


def test_inches_are_told_from_centimetres_but_children_are_not_from_adults():
    random = np.random.RandomState(0)
    assert differ(random.normal(170, 9, 200) / 2.54, random.normal(170, 9, 200))
    assert not differ(random.randint(1, 13, 200), random.randint(40, 90, 200))
    assert not differ(random.rand(5000) * 1.0 // 0.997, random.rand(5000) // 0.5)


@pytest.mark.parametrize("target", ["outcome", "dose"])
def test_under_privacy_other_units_show_in_noisy_counts(tmp_path, target):
    tables = patients(600, 0), scaled(patients(600, 1), "dose", 1000), patients(600, 2)
    with pytest.raises(InputError, match="'dose' is far larger at n1 than at n0, n2"):
        private_sites(tmp_path, *tables, target=target)
    assert sum(private_sites(tmp_path, *tables, target=target, accept="dose").members.shares) <= 0.3


def test_under_privacy_two_humps_at_every_site_are_no_fault(tmp_path):
    tables = [adding(patients(600, s), dose=lambda n: (5.5, 5500.5)[n % 2]) for s in range(2)]
    both = private_sites(tmp_path, *tables)
    assert "dose" in both.columns and sum(both.members.shares) <= 0.3


def test_under_privacy_another_coding_shows_in_noisy_counts(tmp_path):
    with pytest.raises(InputError, match="holds 1, 2 at n1, but 0, 1 at n0, n2"):
        private_sites(tmp_path, *labelled((0, 1), (1, 2), (0, 1), count=400))
    honest = private_sites(tmp_path, *labelled((0, 1), (1, 2), (0, 1, 2), count=400))
    assert honest.classes == ["0", "1", "2"] and sum(honest.members.shares) <= 0.3


def test_peers_must_predict_the_same_column(tmp_path):
    document = network([write_csv(tmp_path / "a.csv", patients(60, 0))] * 2, CSV)
    document["peers"][1]["data"]["target"] = "OUTCOME"
    assert agreed(document, tmp_path).spec.preprocessing["target"] == "outcome"
    document["peers"][1]["data"]["target"] = "ward"
    with pytest.raises(InputError, match=r"data\.target must be the same everywhere"):
        agreed(document, tmp_path)


@pytest.fixture
def resume(tmp_path):
    """Load a run that began on 400 patients again, as a node does with its checkpoint."""
    spec = sites(tmp_path, patients(400, 0)).spec

    def again(rows, **keys):
        topology = parse_topology(
            network([write_csv(tmp_path / "0.csv", rows)], CSV | keys), tmp_path
        )
        return Task(topology, "n0", Given(), 0).learner(spec)

    return again


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (patients(400, 0), {"target": "ward"}, "is 'ward', but the run began with 'outcome'"),
        (patients(3, 0), {}, "changed since the run began, from 400 samples to 3"),
        (
            scaled(patients(400, 0), "dose", 1000),
            {},
            "has changed: the column 'dose' is about 1,000",
        ),
    ],
)
def test_a_run_does_not_resume_on_other_data(resume, rows, keys, message):
    with pytest.raises(InputError, match=message):
        resume(rows, **keys)


def test_a_small_change_to_the_data_is_named(resume, caplog):
    resume(rows := patients(400, 0))
    assert "changed" not in caplog.text
    rows[0]["age"] = 33
    resume(rows)
    assert "0.csv has changed since the run began" in caplog.text
