"""Change the peers, addresses and edges of a running network to those of a topology.

It signs the list with the operator's key. One node that hears it tells the rest, and peers that are
away get it when they return. A peer that is no longer listed is shut out, and its key is revoked.
"""

from argparse import ArgumentParser, Namespace

from dasgd_node.cli.arguments import add_topology
from dasgd_node.cli.operating import add_timeout, require_an_answer
from dasgd_node.report.wording import counted, listed, printable


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    add_timeout(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.deploy.applying import draft, followers, hand_over
    from dasgd_node.topology.reading import load_topology
    from dasgd_node.transport.operating import Operator

    topology = load_topology(arguments.topology)
    topology.require_privacy_choice()
    operator = Operator(topology, arguments.timeout)
    require_an_answer(replies := operator.status(with_list=True))
    answers = {peer: reply for peer, reply in replies.items() if not isinstance(reply, str)}
    change = draft(topology, operator, answers)
    number, dialled = change.signed.peers.number, [p for p, a in answers.items() if not a.through]
    took = hand_over(topology, operator, change.signed, dialled)
    print(f"Handed list {number} of the peers to {listed(took)}.")
    for verb, peers in (("Added", change.added), ("Removed", change.removed)):
        if peers:
            print(printable(f"{verb}: {listed(peers)}."))
    if change.newly_revoked:
        print(f"Revoked {counted(change.newly_revoked, 'key')}.")
    for peer in change.unrevoked:
        print(
            printable(f"{peer}.crt is not here, so {peer} is shut out of this run by its id alone.")
        )
    expected = set(answers).intersection(topology.ids)
    found = followers(operator, number, expected, arguments.timeout)
    if absent := [peer for peer in topology.ids if peer not in found]:
        print(f"Not reached yet: {listed(absent)}. Each gets the list when it links to the others.")
    else:
        print("All peers follow it.")
