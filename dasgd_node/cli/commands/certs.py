"""Make an authority and one key a peer, in certs/ beside the topology file."""

from argparse import ArgumentParser, Namespace

from dasgd_node.cli.options import add_topology


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.deploy.certificates import make_certificates
    from dasgd_node.node.folder import storing
    from dasgd_node.topology.reading import load_topology

    topology = load_topology(arguments.topology)
    folder = topology.resolve(topology.network.certs)
    with storing(folder):
        make_certificates(folder, topology.ids)
    print(f"Wrote {folder}. Give each device ca.crt and its own .crt and .key.")
