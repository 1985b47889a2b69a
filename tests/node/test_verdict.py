"""A run that has learnt nothing saves its model, and does not read as a success."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import dasgd_node
from dasgd_node.cli.progress import print_outcome
from dasgd_node.data.catalogue import given_source
from dasgd_node.node.verdict import judge
from dasgd_node.objective.guessing import Guess
from dasgd_node.objective.task import Given
from dasgd_node.report.run_report import run_report
from dasgd_node.report.runs import load_run
from tests.harness import ring, simulated, summary


def rows(seed, count=400):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def trained(out, samples, outputs=2, loss=None, **sections):
    """`samples` maps a seed to inputs and targets. Seeds 0 and 1 train, and 2 and 3 test."""

    def given(index):
        torch.manual_seed(0)
        data = TensorDataset(*samples(index)), TensorDataset(*samples(2 + index))
        return Given(nn.Linear(4, outputs), given_source(data), loss)

    return simulated(ring(2, **{"training": {"iterations": 80}} | sections), out, given)


def random_labels(seed):
    return rows(seed), (rows(seed + 9)[:, 0] > 0).long()


def separable(seed):
    return rows(seed), (rows(seed)[:, 0] > 0).long()


def test_random_labels_are_told_in_the_summary_the_terminal_and_the_report(tmp_path, capsys):
    result = trained(tmp_path, random_labels)
    assert result["verdict"] == summary(tmp_path / "n1")["verdict"] == "no_better_than_guessing"
    assert (tmp_path / "n1" / "model.safetensors").exists()
    print_outcome(result, tmp_path / "n0" / "model.safetensors")
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.startswith("The run ended no better than guessing after 80 iterations")
    assert f"Guessing gives test accuracy {result['compared_with']['test_accuracy']:.2%}" in second
    page = run_report(load_run(tmp_path))
    assert page.tone == "bad"
    assert page.headline.startswith("The run ended no better than guessing")


def test_python_callers_are_warned(caplog):
    dasgd_node.simulate(nn.Linear(4, 2), [random_labels(0), random_labels(1)], iterations=20)
    assert "no better than guessing" in caplog.text


def test_constant_inputs_are_compared_with_the_classes_of_all_sites_together(tmp_path):
    def samples(seed):
        return torch.ones(400, 4), (torch.arange(400) < (40 if seed % 2 else 160)).long()

    result = trained(tmp_path, samples)
    assert result["verdict"] == "no_better_than_guessing"
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert result["compared_with"] == pytest.approx({"test_accuracy": 0.75, "test_loss": entropy})


@pytest.mark.parametrize(("signal", "verdict"), [(0, "no_better_than_guessing"), (1, "learned")])
def test_a_regression_is_compared_with_the_mean(tmp_path, signal, verdict):
    def samples(seed):
        return rows(seed), 500 + seed % 2 + signal * rows(seed)[:, 0] + rows(seed + 9)[:, 0]

    result = trained(tmp_path, samples, outputs=1)
    variance = torch.cat([samples(2)[1], samples(3)[1]]).var(correction=0).item()
    assert result["verdict"] == verdict
    assert result["compared_with"] == pytest.approx({"test_loss": variance}, rel=1e-4)


def test_a_models_own_loss_is_compared_with_guessing_the_labels_that_count(tmp_path):
    class OwnLoss(nn.Linear):
        def forward(self, inputs, labels):
            logits = super().forward(inputs)
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    data = TensorDataset(torch.ones(400, 4), torch.tensor([0, 0, 0, 1, -100]).repeat(80))
    document = ring(2, training={"iterations": 40})
    result = simulated(
        document, tmp_path, lambda _: Given(OwnLoss(4, 2), given_source((data, data)))
    )
    assert result["verdict"] == "no_better_than_guessing"
    assert result["compared_with"]["test_accuracy"] == 0.75


def test_a_loss_that_training_cannot_lower_ends_no_better_than_it_began(tmp_path):
    def flat(output, target):
        return 0 * output.sum() + target.float().mean()

    result = trained(tmp_path, separable, loss=flat)
    assert result["verdict"] == "no_better_than_start"


@pytest.mark.parametrize(
    ("samples", "verdict"), [(random_labels, "no_better_than_guessing"), (separable, "learned")]
)
def test_a_private_run_is_judged_by_its_released_scores(tmp_path, monkeypatch, samples, verdict):
    # The noise cannot be seeded, so luck gets a margin that it will not reach.
    monkeypatch.setattr("dasgd_node.objective.guessing.LUCKY_ERRORS", 6)
    monkeypatch.setattr("dasgd_node.node.private_evaluation.LUCKY_ERRORS", 6)
    data = {"factory": "given:data", "classes": ["0", "1"]}
    result = trained(tmp_path, samples, data=data, privacy={"epsilon": 30})
    assert result["verdict"] == verdict
    assert result["compared_with"] == {"test_accuracy": 0.5, "test_loss": math.log(2)}


@pytest.mark.parametrize(
    ("loss", "accuracy", "outcome"),
    [
        (0.05, 0.98, "learned"),
        (0.2, 0.995, "learned"),
        (0.0979, 0.981, "no_better_than_guessing"),
    ],
    ids=["a rare class ranked well", "overconfident", "luck"],
)
def test_either_the_loss_or_the_accuracy_may_beat_guessing(loss, accuracy, outcome):
    scores = {"test_loss": loss, "test_accuracy": accuracy}
    start = {"test_loss": 0.7, "test_accuracy": 0.5}
    assert judge(scores, Guess.of_classes(0.098, 0.98, 2000), start, scores).outcome == outcome


def test_a_good_model_that_training_made_worse_is_no_success():
    start, end = ({"test_loss": x, "test_accuracy": 1 - x} for x in (0.1, 0.2))
    verdict = judge(end, Guess.of_classes(0.69, 0.5, 2000), start, end)
    assert (verdict.outcome, verdict.bar) == ("no_better_than_start", start)


def test_there_is_no_verdict_without_a_comparison():
    assert judge({}, None, {}, {}) is None
