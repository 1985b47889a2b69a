"""Validate a topology, and show how well it mixes and the traffic to expect."""

from argparse import ArgumentParser, Namespace

from dasgd_node.cli.options import add_topology


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.topology.overview import overview
    from dasgd_node.topology.reading import load_topology

    facts = overview(load_topology(arguments.topology))
    print(f"{arguments.topology} is valid.")
    for heading, fact in facts.items():
        print(f"  {heading:<13} {fact}")
