"""Five local nodes, from the launch to a saved model that meets the target."""

from scripts.speed.bench import Bench
from scripts.speed.race import race, race_table
from scripts.speed.works import WORKS

table = race_table


def run(bench: Bench) -> None:
    for work in WORKS.values():
        race(bench, work)
