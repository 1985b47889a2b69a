import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasgd_node.errors import InputError
from dasgd_node.report import nodes
from dasgd_node.report.faults import incidents
from dasgd_node.report.runs import load_run
from tests.harness import ROOT
from tests.report.folders import rows, write_lines, write_node, write_run

PEERS = ["n1", "n2", "n10"]
OLDER = ROOT / "tests" / "formats" / "1" / "interrupted"


def test_copied_folders_are_found_under_any_name_and_depth_and_counted_once(tmp_path):
    for peer, place in zip(PEERS, ["pi/var/lib/out", "laptop/out", "stick"], strict=True):
        write_node(tmp_path / place, peer, PEERS, rows(range(5)))
    (tmp_path / "pi" / "loop").symlink_to(tmp_path)
    for folders in ([tmp_path], [tmp_path / "stick", tmp_path, tmp_path / "pi"]):
        assert [node.id for node in load_run(*folders).nodes] == PEERS
    alone = load_run(tmp_path / "stick")
    assert ([node.id for node in alone.nodes], alone.peers) == (["n10"], PEERS)


def test_an_older_folder_is_known_by_its_checkpoint_whatever_it_is_called(tmp_path):
    shutil.copytree(OLDER / "b", tmp_path / "from the pi")
    run = load_run(tmp_path)
    assert ([node.id for node in run.nodes], run.peers) == (["b"], ["a", "b"])
    assert (run.state, run.furthest.iterations) == ("unfinished", 9)


@pytest.mark.parametrize(
    ("peer", "peers", "second", "cause"),
    [
        ("n2", PEERS, {"run": "r2"}, "run ids differ"),
        ("n2", PEERS, {"seed": 7}, "settings differ"),
        ("n1", PEERS, {}, "both folders of n1"),
    ],
)
def test_folders_that_are_not_of_one_run_are_named(tmp_path, peer, peers, second, cause):
    write_node(tmp_path / "first", "n1", PEERS, rows(range(5)), run="r1")
    write_node(tmp_path / "second", peer, peers, rows(range(5)), **second)
    with pytest.raises(InputError, match=f"first and .*second .*{cause}"):
        load_run(tmp_path)


@given(cut=st.integers(0, 2000), padding=st.sampled_from([b"", b"\0" * 50]))
def test_a_file_torn_anywhere_gives_all_of_its_whole_rows(tmp_path_factory, cut, padding):
    path = tmp_path_factory.mktemp("torn") / "metrics.jsonl"
    write_lines(path, rows(range(8)))
    kept = path.read_bytes()[:cut]
    path.write_bytes(kept + padding)
    assert nodes.read_columns(path)["iteration"].tolist() == list(range(kept.count(b"}")))


def test_a_repeated_iteration_counts_as_it_ran_last(tmp_path):
    lines = [
        {"iteration": i, "loss": loss} for i, loss in [(0, 5), (1, 4), (2, 3), (1, 2), (2, None)]
    ]
    write_node(tmp_path / "a", "a", ["a"], lines)
    assert np.array_equal(load_run(tmp_path).curve("loss", "iteration"), [[0, 1], [5, 2]])


def test_a_runs_curve_is_the_mean_of_the_nodes_that_were_there(tmp_path):
    for peer, losses in {"a": {0: 1, 1: 1, 2: 1}, "b": {0: 3, 2: 5}}.items():
        lines = [{"iteration": i, "epoch": i / 2, "loss": loss} for i, loss in losses.items()]
        write_node(tmp_path / peer, peer, ["a", "b"], lines)
    assert np.array_equal(load_run(tmp_path).curve("loss"), [[0, 0.5, 1], [2, 1, 3]])


def test_the_summary_of_an_interruption_lapses_once_the_node_has_resumed(tmp_path):
    write_run(tmp_path, ["a"], 20, finished=False, stop_reason="interrupted", settled_from=100)
    assert (load_run(tmp_path).state, load_run(tmp_path).settled_from) == ("interrupted", None)
    write_lines(tmp_path / "a" / "metrics.jsonl", rows(range(31)))
    assert (load_run(tmp_path).state, load_run(tmp_path).seconds) == ("unfinished", 7.5)


def test_a_divergence_outranks_the_interruptions_that_it_set_off(tmp_path):
    for peer, count, reason in [("a", 6, "interrupted"), ("b", 5, "diverged")]:
        failure = {"finished": False, "stop_reason": reason}
        write_node(tmp_path / peer, peer, ["a", "b"], rows(range(count)), **failure)
    assert load_run(tmp_path).state == "diverged"


def test_an_event_is_told_once_and_a_torn_one_is_counted(tmp_path):
    lost = {"iteration": 7, "event": "lost", "peers": ["c"], "message": "lost c"}
    write_run(tmp_path, ["a", "b"], events=[lost | {"event": "link_down"}, lost])
    path = tmp_path / "a" / "events.jsonl"
    path.write_text('{"iteration": 3, "ev\n' + path.read_text())
    run = load_run(tmp_path)
    assert [(i.iteration, i.peers, i.witnesses) for i in incidents(run)] == [(7, ["c"], ["a", "b"])]
    assert run.nodes[0].torn_events == 1


def test_an_older_folders_faults_are_read_from_its_count_of_members(tmp_path):
    counts = [3, 3, 2, 2, 3]
    write_lines(
        tmp_path / "metrics.jsonl", [{"iteration": i, "members": n} for i, n in enumerate(counts)]
    )
    assert [(i.iteration, i.kind) for i in incidents(load_run(tmp_path))] == [
        (1, "lost"),
        (3, "joined"),
    ]


def test_only_a_run_with_no_run_json_at_all_is_taken_for_an_older_one(tmp_path):
    assert "older release" in load_run(OLDER).furthest.caveats[0]
    write_run(tmp_path, ["a", "b"])
    (tmp_path / "b" / "run.json").unlink()
    run = load_run(tmp_path)
    assert [(node.id, node.caveats) for node in run.nodes] == [("a", ()), ("b", ())]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", '{"iteration": 0}\nnonsense\n{"iteration": 1}\n'),
        ("metrics.jsonl", '{"step": 0}\n'),
        ("metrics.jsonl", '{"iteration": 0}\n{"iteration": "one"}\n'),
        ("summary.json", '{"id": "a"'),
        ("run.json", '{"weights": [1]}'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    write_run(tmp_path)
    (tmp_path / "b" / name).write_text(content)
    with pytest.raises(InputError, match=f"b/{name} is damaged"):
        load_run(tmp_path)


def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch):
    write_run(tmp_path)
    with (tmp_path / "c" / "metrics.jsonl").open("ab") as sparse:
        sparse.truncate(nodes.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over 1 GiB"):
        load_run(tmp_path)
    monkeypatch.setattr(nodes, "MAX_FOLDERS", 2)
    with pytest.raises(InputError, match="over 2 folders"):
        load_run(tmp_path)
