"""`data.time`, and the combinations of keys that are refused before any data is read."""

import numpy as np
import pandas as pd
import pytest

from dasgd_node.errors import InputError
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.gate import Gate
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport.group import Group
from tests.harness import ROOT, ring

SURVIVAL = {"target": "days", "event": "died"}
PRIVATE = {"privacy": {"epsilon": 3}}


def topology(data, folder=ROOT, **sections):
    data = {"name": "csv", "path": "visits.csv"} | data
    return parse_topology(ring(1, data=data, **sections), folder)


@pytest.mark.parametrize("batch", ["auto", "full"])
def test_the_people_seen_last_are_held_out_whole(tmp_path, batch):
    random = np.random.default_rng(0)
    seen = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.permutation(300), "D")
    visits = pd.DataFrame({"who": np.arange(300) // 3, "seen": seen, "a": random.normal(size=300)})
    visits.assign(y=random.normal(size=300)).to_csv(tmp_path / "visits.csv", index=False)

    def task(**keys):
        data = {"target": "y", "group": "who"} | keys
        return Task(topology(data, tmp_path, training={"batch_size": batch}), "n0", Given(), 0)

    spec = (first := task(time="Seen")).negotiate(Gate(Group.alone("n0")))
    held = np.concatenate([part.rows for part in first.learner(spec).samples.held_out()])
    latest = visits.groupby("who")["seen"].max().nlargest(10).index
    assert sorted(held) == list(visits.index[visits["who"].isin(latest)])
    assert [column["name"] for column in spec.preprocessing["inputs"]["columns"]] == ["a"]
    with pytest.raises(InputError, match=r"data\.time is none, but the run began with 'Seen'"):
        task().learner(spec)


@pytest.mark.parametrize(
    ("data", "sections", "cause"),
    [
        ({}, {}, "needs `target`, the column to predict, or `task: anomaly`"),
        ({"task": "anomaly", "target": "y"}, {}, "takes no `target`"),
        ({"time": "days", "event": "died"}, {}, "survival needs `target`"),
        ({"task": "survival", "target": "days"}, {}, "survival needs"),
        (SURVIVAL | {"time": "Days"}, {}, "'days' comes twice"),
        (SURVIVAL, {"training": {"loss": "mse"}}, "brings its own loss"),
        (SURVIVAL, {"training": {"class_weights": "balanced"}}, "has no classes"),
        ({"name": "npz", "target": ["a", "b"]}, {}, "several targets are for csv data"),
        (SURVIVAL, PRIVATE, "Cox loss .* cannot be private.* `privacy: trusted`"),
        ({"target": "y", "time": "seen"}, PRIVATE, "cannot be private.* `data.test`"),
        ({"target": ["a", "b"]}, PRIVATE, "set `task: regression` for quantities"),
        ({"target": "y"}, PRIVATE | {"training": {"class_weights": "balanced"}}, "--threshold"),
    ],
)
def test_keys_that_do_not_go_together_are_refused_with_the_choices(data, sections, cause):
    with pytest.raises(InputError, match=cause):
        topology(data, **sections)
