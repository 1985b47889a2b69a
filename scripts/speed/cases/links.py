"""CIFAR-10 over slow links, from launch to the target."""

from scripts.speed.bench import Bench
from scripts.speed.race import race, race_table
from scripts.speed.relay import Link
from scripts.speed.works import WORKS

FAST, SLOW = Link(100, 20), Link(10, 100)

table = race_table


def run(bench: Bench) -> None:
    for link in (FAST, SLOW):
        race(bench, WORKS["cifar10"], link)
