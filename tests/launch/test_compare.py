"""`dasgd compare` and the function under it."""

import csv
import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dasgd_node.cli.arguments import keys_and_values, whole_numbers
from dasgd_node.cli.comparison_table import print_comparison
from dasgd_node.errors import InputError, Interrupted, StorageError
from dasgd_node.launch.comparison.cases import Case, grid, validated
from dasgd_node.launch.comparison.folders import folder_name, holding
from dasgd_node.launch.comparison.listing import Listing
from dasgd_node.launch.comparison.results import Result, mean_and_margin
from dasgd_node.launch.comparison.running import compare
from dasgd_node.report.comparison import load_comparison
from dasgd_node.report.comparison_report import comparison_report
from dasgd_node.topology.methods import METHODS
from dasgd_node.topology.reading import parse_topology
from tests import problems
from tests.harness import (
    DASGD,
    ROOT,
    dasgd,
    eventually,
    iteration,
    ring,
    simulated,
    summary,
    write_topology,
)

AS_IT_IS = [Case("as it is", {})]


def line(algorithm="paper", **training):
    return ring(2, **problems.line(algorithm, **{"iterations": 6, "batch_size": 8} | training))


def topology(*arguments, **training):
    return parse_topology(line(*arguments, **training), ROOT)


def typed(text):
    return keys_and_values("--vary", shlex.split(text))


def rows(out):
    with (out / "comparison.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def model(folder):
    return (folder / "n0" / "model.safetensors").read_bytes()


@pytest.fixture
def started(caplog, monkeypatch):
    """Gives the runs that began since it was last called."""
    monkeypatch.setattr(logging.getLogger("dasgd"), "propagate", True)
    caplog.set_level(logging.INFO, "dasgd")

    def take():
        runs = re.findall(r"run \d+ of \d+: (.*)", "\n".join(caplog.messages))
        caplog.clear()
        return runs

    return take


def test_the_command_prints_the_mean_and_interval_of_the_rows_that_it_writes(tmp_path):
    path = write_topology(tmp_path, ring(2, training={"iterations": 8}))
    options = shlex.split("--methods Auto, dsgd --vary beta=1.1, 1.2 --seeds 1,2")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = dasgd("compare", path, "--out", tmp_path / "out", *options, env=ascii_only)
    assert result.returncode == 0
    listing = json.loads((tmp_path / "out" / "comparison.json").read_text())
    assert listing["format"] == 1
    assert {case["label"]: case["settings"] for case in listing["cases"]} == {
        "auto, beta=1.1": {"algorithm.name": "auto", "algorithm.beta": 1.1},
        "auto, beta=1.2": {"algorithm.name": "auto", "algorithm.beta": 1.2},
        "dsgd": {"algorithm.name": "dsgd"},
    }
    for case in listing["cases"]:
        scores = [summary(tmp_path / "out" / r["folder"])["test_accuracy"] for r in case["runs"]]
        own = [row for row in rows(tmp_path / "out") if row["case"] == case["label"]]
        assert [float(row["test_accuracy"]) for row in own] == scores
        shown = f"{np.mean(scores):.2%} ± {100 * 12.7062047 * abs(scores[0] - scores[1]) / 2:.2f}"
        assert re.search(rf"^{case['label']} +2/2 +{shown} ", result.stdout, re.MULTILINE)


def test_each_run_is_the_run_that_its_settings_give_alone(tmp_path):
    cases = [Case("auto", {"algorithm": "auto"}), Case("slow", {"algorithm.beta": 1.1})]
    results = compare(topology(), cases, tmp_path / "out", [1, 2])
    simulated(line({"name": "paper", "beta": 1.1}, seed=2), tmp_path / "alone")
    assert model(results[-1].folder) == model(tmp_path / "alone")
    assert len({model(result.folder) for result in results}) == 4


def test_runs_go_seed_by_seed_or_case_by_case(tmp_path, started):
    cases = [Case("a", {"r": 0.5}), Case("b", {"r": 0.6})]
    compare(topology(iterations=1), cases, tmp_path / "seed", [2, 1])
    assert started() == ["a, seed 2", "b, seed 2", "a, seed 1", "b, seed 1"]
    compare(topology(iterations=1), cases, tmp_path / "case", [2, 1], order="case")
    assert started() == ["a, seed 2", "a, seed 1", "b, seed 2", "b, seed 1"]


def test_more_seeds_and_values_reuse_what_is_there_and_fewer_delete_nothing(tmp_path, started):
    base = topology()
    first = compare(base, grid(base, []), tmp_path, [1])[0].folder
    before = contents(first)
    assert started() == ["paper, seed 1"]
    compare(base, grid(base, typed("beta=1.3,1.2")), tmp_path, [1, 2])
    assert started() == ["beta=1.2, seed 1", "beta=1.3, seed 2", "beta=1.2, seed 2"]
    compare(base, grid(base, typed("beta=1.20")), tmp_path, [2])
    assert (started(), len(rows(tmp_path))) == ([], 1)
    assert contents(first) == before


def test_cases_with_the_same_settings_share_their_runs(tmp_path, started):
    cases = [Case("beta", {"beta": 1.3}), Case("r", {"r": 0.99})]
    one, other = compare(topology(), cases, tmp_path, [1])
    assert (one.folder, other.state, len(started())) == (other.folder, "finished", 1)


def test_runs_with_other_settings_are_refused_and_left_as_they_are(tmp_path, started):
    folder = compare(topology(), AS_IT_IS, tmp_path, [1])[0].folder
    before = contents(tmp_path)
    with pytest.raises(StorageError, match=r"training\.iterations differs: 6 at its runs, 7 at"):
        compare(topology(iterations=7), AS_IT_IS, tmp_path, [2])
    with pytest.raises(StorageError, match=r"data\.factory differs"):
        changed = line() | {"data": {"factory": "elsewhere:load"}}
        compare(parse_topology(changed, ROOT), AS_IT_IS, tmp_path, [1])
    with pytest.raises(StorageError, match="--launch differs"):
        compare(topology(), AS_IT_IS, tmp_path, [1], over_grpc=True)
    assert contents(tmp_path) == before

    started()
    patient = line(seed=9) | {"network": {"peer_timeout": 99}}
    compare(parse_topology(patient, ROOT), AS_IT_IS, tmp_path, [1])
    assert started() == []

    (folder.parent / "settings.json").write_text("{")
    with pytest.raises(StorageError, match=r"settings\.json is missing or damaged"):
        compare(topology(), AS_IT_IS, tmp_path, [1])


def test_a_key_that_a_later_release_adds_disowns_runs_only_if_it_is_changed(tmp_path, started):
    path = compare(topology(), AS_IT_IS, tmp_path, [1])[0].folder.parent / "settings.json"
    older = json.loads(path.read_text())
    del older["algorithm.tau"]
    path.write_text(json.dumps(older))
    compare(topology(), AS_IT_IS, tmp_path, [1])
    assert len(started()) == 1
    with pytest.raises(StorageError, match=r"algorithm\.tau differs"):
        compare(topology({"name": "paper", "tau": 1e-5}), AS_IT_IS, tmp_path, [1])


def test_a_folder_that_is_in_use_or_holds_something_else_is_refused(tmp_path):
    with holding(tmp_path / "busy"), pytest.raises(StorageError, match="in use"):
        compare(topology(), AS_IT_IS, tmp_path / "busy")
    for index, name in enumerate(("comparison.csv", "comparison.json", "n0/metrics.jsonl")):
        path = tmp_path / str(index) / name
        path.parent.mkdir(parents=True)
        path.write_text("mine")
        with pytest.raises(StorageError, match=name):
            compare(topology(), AS_IT_IS, tmp_path / str(index))
        assert contents(tmp_path / str(index)) == {path: b"mine"}


def test_a_start_that_failed_does_not_hold_the_folder_against_the_mended_file(tmp_path):
    mistyped = line() | {"data": {"factory": "tests.problems:line_dat"}}
    with pytest.raises(InputError, match=r"case 'as it is', seed 1: .*line_dat"):
        compare(parse_topology(mistyped, ROOT), AS_IT_IS, tmp_path, [1])
    assert compare(topology(), AS_IT_IS, tmp_path, [1])[0].state == "finished"


def test_a_run_that_diverges_is_recorded_and_the_others_go_on(tmp_path, started, capsys):
    cases = [Case("wild", {"initial_stepsize": 1e300}), *AS_IT_IS]
    compare(topology(), cases, tmp_path, [1])
    print_comparison(compare(topology(), cases, tmp_path, [1]))
    assert len(started()) == 2
    wild, tame = rows(tmp_path)
    assert (wild["state"], wild["iterations"], tame["state"]) == ("diverged", "", "finished")
    assert "not finite" in wild["error"]
    assert "Diverged, and left out: wild (seed 1)" in capsys.readouterr().out


def test_a_run_that_was_killed_just_before_its_summary_is_not_repeated(tmp_path):
    (first,) = compare(topology(), AS_IT_IS, tmp_path, [1])
    (first.folder / "summary.json").unlink()
    assert compare(topology(), AS_IT_IS, tmp_path, [1])[0].figures == first.figures


def test_ctrl_c_leaves_cleanly_and_the_run_resumes_to_the_same_model(tmp_path, caplog, started):
    document = line(iterations=60, loss="tests.problems:scripted_mse")
    out, brake = tmp_path / "out", tmp_path / "brake"
    brake.write_text("0.1")
    command = [*DASGD, "compare", write_topology(tmp_path, document), "--out", out]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "BRAKE": str(brake)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            eventually(lambda: any(iteration(n) > 1 for n in out.glob("*/*/n0")), "training")
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert said.endswith("the same command resumes\n") and "Traceback" not in said
    assert [(row["seed"], row["state"]) for row in rows(out)] == [
        (seed, "unfinished") for seed in ("42", "1010", "2024")
    ]
    (result,) = compare(parse_topology(document, ROOT), AS_IT_IS, out, [42])
    assert re.search(r"resuming from iteration [1-9]", caplog.text)
    simulated(document, tmp_path / "unbroken")
    assert model(result.folder) == model(tmp_path / "unbroken")


def test_no_run_starts_after_the_request_to_leave(tmp_path, started):
    leaving = threading.Event()
    with pytest.raises(Interrupted):
        compare(topology(), AS_IT_IS, tmp_path, leaving=leaving, watch=lambda _: leaving.set())
    assert len(started()) == 1


def test_runs_over_grpc_give_the_simulated_model_and_leave_torch_to_the_nodes(tmp_path):
    path, out = write_topology(tmp_path, line()), tmp_path / "out"
    program = (
        "import sys; from dasgd_node.cli.main import main; main(); print('torch' in sys.modules)"
    )
    arguments = ["compare", path, "--out", out, "--seeds", "42", "--launch"]
    command = [sys.executable, "-c", program, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=240)
    assert result.stdout.endswith("comparison.csv\nFalse\n"), result.stderr
    simulated(line(), tmp_path / "simulated")
    assert model(out / rows(out)[0]["folder"]) == model(tmp_path / "simulated")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm.beta": 2}, r"algorithm\.beta: should be less than"),
        ({"algorithm.betta": 1.2}, "did you mean 'beta'"),
        ({"algorithm.name": "dsdg"}, "did you mean 'dsgd'"),
        ({"algorithm.name": "dsgd", "beta": 1.2}, "does not use beta"),
        ({"settle": False, "iterations": None}, r"would never stop.*training\.epochs"),
        ({"training.seed": 1}, "seeds"),
        ({"name": "auto"}, r"algorithm\.name or model\.name"),
        ({"r": 0.5, "algorithm.r": 0.6}, "given twice"),
        ({"peers.2.device": "cpu"}, "position from 0 to 1"),
        ({"training.iterations.most": 1}, "single value"),
        ({"peers.1.data": {"name": "csv", "path": "none.csv", "target": "y"}}, r"n1: .*none\.csv"),
        ({"training.metric": "tests.problems:nothing"}, "nothing"),
    ],
)
def test_a_bad_case_is_named_before_any_run_starts(tmp_path, started, settings, message):
    with pytest.raises(InputError, match=f"^case 'last': .*{message}"):
        compare(topology(), [*AS_IT_IS, Case("last", settings)], tmp_path)
    assert started() == []


def test_bad_seeds_and_too_many_runs_are_refused_before_anything_is_written(tmp_path):
    for seeds, message in (([1, 2**32], r"training\.seed"), (range(1001), "1,001 runs")):
        with pytest.raises(InputError, match=message):
            compare(topology(), AS_IT_IS, tmp_path / "out", seeds)
    with pytest.raises(InputError, match="1,000,000,000 runs"):
        grid(topology(), [(key, range(1000)) for key in ("r", "beta", "l2")])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("method", METHODS)
def test_each_method_takes_the_files_keys_that_it_uses_and_else_its_own_defaults(method):
    base = topology({"name": "paper", "beta": 1.1, "mixing_rounds": 3})
    used = {k: v for k, v in (("beta", 1.1), ("mixing_rounds", 3)) if k in METHODS[method].defaults}
    variant = validated(base, Case(method, {"algorithm.name": method}))
    assert variant.seeded(1).algorithm == topology({"name": method, **used}).algorithm


def test_a_key_is_varied_only_for_the_methods_that_use_it():
    cases = grid(topology(), typed("algorithm=auto,PAPER,gt,dsgt mixing-rounds=1,2,2.0"))
    rounds = [f"{m}, mixing_rounds={n}" for m in ("paper", "gradient-tracking") for n in (1, 2)]
    assert [case.label for case in cases] == ["auto", *rounds]
    with pytest.raises(InputError, match=r"algorithm\.beta is not used by dsgd or adam"):
        grid(topology(), typed("algorithm=dsgd,adam beta=1.1"))


def test_a_graph_or_a_name_takes_the_place_of_edges_or_a_factory():
    base = parse_topology(ring(3, **problems.line(), edges=edges("n0 n1", "n1 n2")), ROOT)
    (case,) = grid(base, typed("graph=complete model=mlp Peers[2].device=cpu"))
    changed = validated(base, case).topology
    assert len(changed.weights.rows["n0"]) == 2
    assert (changed.model.name, changed.peers[2].device) == ("mlp", "cpu")


def edges(*pairs):
    return [{"between": pair.split()} for pair in pairs]


@pytest.mark.parametrize(
    "text",
    ["r=0.5,0.9", "r=0.5, 0.9", "r=0.5 0.9", "'r=0.5 0.9'", "r = 0.5 , 0.9,", "r 0.5 0.9 0.5"],
)
def test_commas_and_spaces_both_separate_values(text):
    assert typed(text) == [("r", ["0.5", "0.9"])]


@pytest.mark.parametrize("text", ["r=0.5 l2=0,1", "r=0.5,l2=0,1", "'r = 0.5, l2 = 0 1'"])
def test_one_option_may_hold_several_keys(text):
    assert typed(text) == [("r", ["0.5"]), ("l2", ["0", "1"])]


def test_paths_keep_their_spaces_and_brackets_make_a_list():
    assert typed("'data.path=site a.csv, day=2.csv' freeze=[a,b],null") == [
        ("data.path", ["site a.csv", "day=2.csv"]),
        ("freeze", [["a", "b"], None]),
    ]
    assert whole_numbers("--seeds", ["1,2", "3,", "4 5"]) == [1, 2, 3, 4, 5]
    for mistake in ("r", "r=", "r=,", "=1"):
        with pytest.raises(InputError, match="--vary"):
            typed(mistake)


def test_text_stays_text_in_the_csv_and_on_the_terminal(tmp_path, capsys):
    label = '=SUM(1,"2") [red]\x1b[2J'
    print_comparison(compare(topology(), [Case(label, {})], tmp_path, [1]))
    assert rows(tmp_path)[0]["case"] == f"'{label}"
    assert r"[red]\x1b[2J" in capsys.readouterr().out


def test_the_table_says_when_a_case_has_no_test_score(tmp_path, capsys):
    results = [
        Result(validated(topology(), Case(label, {})), 1, tmp_path, "finished", figures)
        for label, figures in (("a", {"test_loss": 0.5}), ("b", {"train_loss": 0.25}))
    ]
    print_comparison(results)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2:] for line in lines[1:3]] == [["0.5000", "-"], ["-", "0.2500"]]
    assert "give the data a test set" in lines[-1]


@given(
    st.lists(st.text(max_size=300) | st.sampled_from(["..", "/a", "a/", "A", "nul"]), max_size=6)
)
def test_folder_names_are_safe_and_distinct_whatever_the_values(values):
    variants = [validated(topology(), Case("", {"network.certs": value})) for value in values]
    names = {folder_name(variant) for variant in variants}
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,60}[a-z0-9]", name) for name in names)
    assert len(names) == len({variant.topology.network.certs for variant in variants})


@pytest.mark.parametrize("folder", ["../other", "/etc", "a/../..", "C:\\runs", "..\\up", ""])
def test_a_listing_cannot_point_out_of_its_folder(tmp_path, folder):
    case = {"label": "a", "settings": {}, "runs": [{"seed": 1, "folder": folder}]}
    (tmp_path / "comparison.json").write_text(json.dumps({"format": 1, "cases": [case]}))
    with pytest.raises(StorageError, match="inside"):
        Listing.read(tmp_path)


@given(st.integers(2, 30), st.integers(0, 2**32 - 1))
def test_the_interval_is_students_over_the_samples_that_are_known(count, seed):
    curves = np.random.RandomState(seed).normal(size=(count, 3))
    mean, margin = mean_and_margin([*curves, [None, np.nan, np.inf]])
    expected = stats.ttest_1samp(curves, 0).confidence_interval(0.95)
    np.testing.assert_allclose([mean - margin, mean + margin], expected, atol=1e-9)
    np.testing.assert_equal(mean_and_margin(curves[:1]), (curves[0], [np.nan] * 3))


@pytest.mark.long
def test_epsilon_is_varied_from_a_trusted_file_and_is_among_the_results(tmp_path, capsys):
    base = parse_topology(ring(2, training={"iterations": 5}), ROOT)
    results = compare(base, grid(base, typed("epsilon=1,4,null")), tmp_path, [1])
    strict, lax, trusted = (row["epsilon"] for row in rows(tmp_path))
    assert 0.95 < float(strict) <= 1 and 3.8 < float(lax) <= 4 and trusted == ""
    print_comparison(results)
    heading, *cases = (text.split() for text in capsys.readouterr().out.splitlines()[:4])
    assert ("epsilon" in heading, cases[0][4], cases[2][4]) == (True, f"{float(strict):.3g}", "-")
    page = comparison_report(load_comparison(tmp_path))
    column = page.tables[0].headings.index("Epsilon")
    assert [row[column] for row in page.tables[0].rows][1:] == [f"{float(lax):.3g}", "-"]
    assert "local-test-accuracy-by-epoch" in [chart.name for chart in page.charts]


@pytest.mark.parametrize("stored", [{}, {"privacy": '"trusted"'}])
def test_runs_stored_with_or_without_trusted_are_found_but_not_taken_for_private(
    tmp_path, started, stored
):
    document = ring(2, training={"iterations": 2})
    compare(parse_topology(document, ROOT), AS_IT_IS, tmp_path, [1])
    (path,) = tmp_path.glob("*/settings.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | stored))
    assert started()
    for privacy in ("trusted", None):
        compare(parse_topology(document | {"privacy": privacy}, ROOT), AS_IT_IS, tmp_path, [1])
    assert not started()
    private = parse_topology(document | {"privacy": {"epsilon": 3}}, ROOT)
    with pytest.raises(StorageError, match=r"privacy\."):
        compare(private, AS_IT_IS, tmp_path, [1])
