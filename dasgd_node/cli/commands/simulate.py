"""Run every peer in one process, with the same loop and no sockets."""

from argparse import ArgumentParser, Namespace

from dasgd_node.cli.arguments import add_from, add_out, add_topology


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    add_out(parser)
    add_from(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.topology.reading import load_topology

    topology, out = load_topology(arguments.topology), arguments.out

    from dasgd_node.cli.progress import print_outcome, showing_progress
    from dasgd_node.cli.signals import leave_on_signals
    from dasgd_node.launch.simulation import simulate
    from dasgd_node.node.folder import MODEL
    from dasgd_node.node.life import Setup
    from dasgd_node.objective.task import Given

    given = Given(start_from=arguments.start_from)
    setups = [
        Setup(topology, peer, out, given, local_index=i) for i, peer in enumerate(topology.sites)
    ]
    with showing_progress() as show:
        summary = simulate(setups, leave_on_signals(), show)
    print_outcome(summary, out / summary["finished_peers"][0] / MODEL)
