import math

import pytest

from dasgd_node.node.tally import tally_folder
from scripts.privacy_audit.__main__ import main
from scripts.privacy_audit.canaries import Guesses


def test_the_audit_reads_rows_only_when_trusted_and_notices_missing_noise(capsys):
    """Each of the checks on a noisy run fails by chance at most once in 100,000 runs."""
    code, table = main(["--reduced"]), capsys.readouterr().out
    assert (code, table.count(" yes\n")) == (0, 7), table
    assert not tally_folder().exists()


def test_faultless_guesses_give_the_odds_at_which_they_have_a_chance_of_one_in_twenty():
    each = 0.05 ** (1 / 100)
    bound = Guesses(canaries=1000, made=100, right=100).least_epsilon(delta=0)
    assert bound == pytest.approx(math.log(each / (1 - each)))


def test_delta_lowers_the_bound_and_blind_guesses_give_none():
    guesses = Guesses(canaries=10_000, made=100, right=95)
    assert 0 < guesses.least_epsilon(delta=1e-5) < guesses.least_epsilon(delta=0)
    assert Guesses(canaries=1000, made=100, right=50).least_epsilon(delta=1e-5) == 0
