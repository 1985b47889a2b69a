"""The paper's CNNs on five local nodes, from launch to the target."""

from scripts.speed.bench import TARGETS, Bench
from scripts.speed.race import race, race_table

table = race_table


def run(bench: Bench) -> None:
    for data in TARGETS:
        race(bench, data)
