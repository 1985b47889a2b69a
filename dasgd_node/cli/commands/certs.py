"""Make an authority and one key a peer, in certs/ beside the topology file.

Run again, it adds only what is missing.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dasgd_node.cli.arguments import add_topology, between
from dasgd_node.errors import InputError


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    parser.add_argument("--id", help="only this peer, or `operator`")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--renew", action="store_true", help="certify the same keys again")
    action.add_argument(
        "--revoke", action="store_true", help="revoke the key of --id, and make it a new one"
    )
    action.add_argument(
        "--request", action="store_true", help="on a device: make its key and a signing request"
    )
    action.add_argument("--sign", type=Path, metavar="CSR", help="sign a device's request as --id")
    parser.add_argument("--ca", type=Path, metavar="FILE", help="your own authority's certificate")
    parser.add_argument("--ca-key", type=Path, metavar="FILE", help="its key, which is not copied")
    parser.add_argument(
        "--days", type=between(int, 1, 3650), help="how long new certificates last (default: 825)"
    )


def run(arguments: Namespace) -> None:
    from dasgd_node.deploy.certificates import VALID_DAYS, Certificates
    from dasgd_node.node.folder import storing
    from dasgd_node.topology.reading import load_topology
    from dasgd_node.transport.tls import OPERATOR

    topology, chosen = load_topology(arguments.topology), arguments.id
    if chosen is None and (arguments.request or arguments.sign):
        raise InputError("say with --id which peer the request is for")
    if chosen is None and arguments.revoke:
        raise InputError("say with --id whose key is to be revoked")
    if chosen not in (None, OPERATOR):
        topology.peer(chosen)
    holders = [*topology.ids, OPERATOR] if chosen is None else [chosen]
    folder = topology.resolve(topology.network.certs)
    with storing(folder):
        days = arguments.days or VALID_DAYS
        certificates = Certificates(folder, days, arguments.ca, arguments.ca_key)
        if arguments.request:
            print(f"Wrote {certificates.request(chosen)}. The key stays here.")
            print(f"Where the authority is: dasgd certs TOPOLOGY --id {chosen} --sign {chosen}.csr")
        elif arguments.sign:
            print(f"{chosen}: {certificates.sign(chosen, arguments.sign)}")
            print(f"Copy ca.crt and {chosen}.crt from {folder} to the device, beside its key.")
        elif arguments.revoke:
            print(f"{chosen}: {certificates.replace(chosen)}")
            print("A running network learns of it from `dasgd apply`.")
            print(f"Then give {chosen} its new {chosen}.crt and {chosen}.key, from {folder}.")
        else:
            act = certificates.renew if arguments.renew else certificates.provide
            for holder in holders:
                print(f"{holder}: {act(holder)}")
            print(f"They are in {folder}. A device needs only ca.crt and its own .crt and .key.")
