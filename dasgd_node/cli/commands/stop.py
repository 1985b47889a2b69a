"""Ask a running network to settle now, save its model and exit.

One node that hears it tells the rest. To pause a node and resume later, send it SIGTERM instead.
"""

from argparse import ArgumentParser, Namespace

from dasgd_node.cli.operating import add_network, find_network, require_an_answer
from dasgd_node.report.wording import printable


def configure(parser: ArgumentParser) -> None:
    add_network(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.transport.operating import Operator

    replies = Operator(find_network(arguments), arguments.timeout).stop()
    require_an_answer(replies)
    told = [peer for peer, reply in replies.items() if not isinstance(reply, str)]
    print(f"Asked {', '.join(told)} to stop.")
    for peer, reply in replies.items():
        if isinstance(reply, str):
            print(f"{peer} was not asked ({printable(reply)}); its links pass the request on.")
    print("The network settles, saves its model and exits; `dasgd status --watch` follows it.")
