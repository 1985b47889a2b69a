"""Write a bundle for each device, to run under systemd, Compose or Kubernetes.

A bundle holds that device's key, code and data, and a README.txt with the commands to run there.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from dasgd_node.cli.arguments import add_topology, between, local_address


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=("systemd", "compose", "kubernetes"))
    add_topology(parser)
    option = parser.add_argument
    option("--out", type=Path, metavar="DIR", help="default: bundles/KIND beside the topology")
    option("--id", action="append", help="only this peer's bundle, as for a newcomer")
    option(
        "--include",
        action="append",
        metavar="PATH",
        help="also copy this, from the topology's folder; {id} and {index} stand for each peer's",
    )
    option("--metrics", type=local_address, metavar="[HOST:]PORT", help="as for `dasgd node`")
    option("--venv", type=_venv, metavar="DIR", help="systemd: default /opt/dasgd/venv")
    option("--image", type=_image, help="containers: default dasgd-node:cpu or dasgd-node:cuda")
    option(
        "--health-port",
        type=between(int, 1024, 64_000),
        metavar="PORT",
        help="containers: default 9470; under Compose, each later peer takes the next",
    )


def run(arguments: Namespace) -> None:
    from dataclasses import fields

    from dasgd_node.deploy.bundles.bundle import Options
    from dasgd_node.deploy.bundles.writing import write_bundles
    from dasgd_node.topology.reading import load_topology

    topology = load_topology(arguments.topology)
    topology.require_privacy_choice()
    out = arguments.out or arguments.topology.parent / "bundles" / arguments.kind
    given = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if value is not None})
    for note in write_bundles(topology, arguments.kind, out, options):
        print(note)
    print(f"Wrote a bundle for {', '.join(options.id) or 'each peer'} in {out}.")
    print("Copy each to its own device, and follow the README.txt in it.")


def _venv(typed: str) -> str:
    if not typed.startswith("/") or ":" in typed or not typed.isprintable():
        raise ArgumentTypeError(f"{typed!r} must be an absolute path on one line, with no colon")
    return typed


def _image(typed: str) -> str:
    if not typed or " " in typed or not typed.isprintable():
        raise ArgumentTypeError(f"{typed!r} is not the name of an image")
    return typed
