"""Writing all bundles, or none."""

import copy
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dasgd_node.deploy.bundles import compose, kubernetes, systemd
from dasgd_node.deploy.bundles.bundle import (
    CERTS,
    TASK,
    TOPOLOGY,
    WRITABLE,
    Bundle,
    Options,
    as_yaml,
    service_name,
)
from dasgd_node.deploy.bundles.contents import MARKER, Contents
from dasgd_node.deploy.certificates import read_chain, write_chain, write_private
from dasgd_node.errors import InputError
from dasgd_node.node.folder import storing
from dasgd_node.topology.model import GIVEN
from dasgd_node.topology.peers import Peer, is_loopback, split_address
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.revocation import REVOKED, read_revoked, revoked_file
from dasgd_node.transport.tls import Identity, fault, key_of

KINDS = {"systemd": systemd, "compose": compose, "kubernetes": kubernetes}
# Beside the bundles: the topology with the addresses that they use, for `status` and `stop`.
OPERATOR_TOPOLOGY = "operator.yaml"
FIRST_PORT = 50051


def write_bundles(topology: Topology, kind: str, out: Path, options: Options) -> list[str]:
    """Make `out`, with a folder a peer. Returns what the user must know."""
    if GIVEN in (topology.model.name, *(data.name for data in topology.site_data)):
        raise InputError(
            f"`{GIVEN}` is for the Python API; name a factory, which a bundle can hold"
        )
    with storing(out):
        # An older bundle may have been run in place, and hold a model or a device's only key.
        if out.exists() and any(out.iterdir()):
            raise InputError(f"{out} is not empty; remove it, or choose another --out")
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".bundles-", dir=out.absolute().parent))
        try:
            (draft / MARKER).touch()
            (draft / ".gitignore").write_text("*\n")
            notes = list(_fill(draft, topology, kind, options))
            draft.replace(out)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return notes


def _fill(out: Path, topology: Topology, kind: str, options: Options) -> Iterator[str]:
    common = topology.model_dump(mode="json", exclude_unset=True)
    certs = topology.resolve(topology.network.certs)
    if note := _place_peers(common["peers"], in_pods=kind == "kubernetes"):
        (out / OPERATOR_TOPOLOGY).write_text(as_yaml(_with_certs(common, str(certs))))
        yield f"{note} Give `dasgd status` and `stop` the {OPERATOR_TOPOLOGY} beside the bundles."
    contents = Contents(topology, options.include)
    only = {topology.peer(peer).id for peer in options.id} or set(topology.ids)
    concerned: dict[str, list[str]] = {}
    for index, peer in enumerate(topology.peers):
        if peer.id not in only:
            continue
        folder, document = out / peer.id, _with_certs(common, f"../{CERTS}")
        folder.mkdir(mode=0o700)
        for part in WRITABLE:
            (folder / part).mkdir()
        has_key = _pack_identity(certs, peer.id, folder / CERTS)
        packed = contents.pack(peer, folder / TASK, document)
        if not has_key:
            packed.notes.append(f"its key is not here; put it at {CERTS}/{peer.id}.key")
        (folder / TASK / TOPOLOGY).write_text(as_yaml(document))
        placed = Peer.model_validate(document["peers"][index])
        bundle = Bundle(
            folder, peer, placed, index, options, has_key, packed.on_device, packed.holds_data
        )
        for name, text in KINDS[kind].files(bundle).items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_private(folder / name, text.encode())
        (folder / "README.txt").write_text(_readme(bundle, packed.notes, KINDS[kind].steps(bundle)))
        for note in packed.notes:
            concerned.setdefault(note, []).append(peer.id)
    yield from (f"{', '.join(peers)}: {note}" for note, peers in concerned.items())


def _with_certs(document: dict[str, Any], certs: str) -> dict[str, Any]:
    document = copy.deepcopy(document)
    document.setdefault("network", {})["certs"] = certs
    return document


def _pack_identity(certs: Path, peer_id: str, target: Path) -> bool:
    """False if the key is not here, because it was made on the device."""
    authorities, chain = read_chain(certs / "ca.crt"), read_chain(certs / f"{peer_id}.crt")
    why, revoked = fault(chain[0], peer_id, authorities), read_revoked(certs / REVOKED)
    if key_of(chain[0]) in revoked:
        why = "its key is revoked; `dasgd certs` makes a new one"
    if why:
        raise InputError(f"cannot use {certs / peer_id}.crt: {why}")
    target.mkdir(mode=0o700)
    write_chain(target / "ca.crt", authorities)
    write_chain(target / f"{peer_id}.crt", chain)
    if revoked:
        (target / REVOKED).write_bytes(revoked_file(revoked))
    if has_key := (certs / f"{peer_id}.key").exists():
        write_private(target / f"{peer_id}.key", Identity.load(certs, peer_id).key)
    return has_key


def _readme(bundle: Bundle, notes: list[str], steps: dict[str, list[str]]) -> str:
    parts = [f"The bundle of {bundle.peer.id}. Give it to that device alone."]
    if bundle.peer.is_relay:
        notes = [*notes, "a relay keeps no model, and ends once the sites have theirs"]
        steps = {title: commands for title, commands in steps.items() if title != "Take the model"}
    parts += [f"Note: {note}." for note in notes]
    parts += ["\n    ".join([f"{title}:", *commands]) for title, commands in steps.items()]
    return "\n\n".join(parts) + "\n"


def _place_peers(entries: list[dict[str, Any]], in_pods: bool) -> str | None:
    """Complete `entries`, the peers as plain data. Returns a note if addresses were made up.

    Without addresses of their own, peers share one place.
    """
    listening = [entry for entry in entries if entry.get("listen", True)]
    lacking = [entry for entry in listening if "address" not in entry]
    local = [e for e in listening if "address" in e and is_loopback(e["address"])]
    unplaced = lacking + local if in_pods else lacking
    if unplaced and len(lacking) + len(local) < len(listening):
        raise InputError(
            f"{unplaced[0]['id']} needs an `address` that other devices can dial, "
            "or `listen: false` if it only dials out"
        )
    if in_pods:
        for entry in entries:
            if bind := entry.pop("bind", None):
                entry["bind"] = f"[::]:{split_address(bind)[1]}"
            if entry.get("device", "").startswith("cuda"):
                # A pod sees only the GPU that it was given.
                entry["device"] = "cuda"
    taken = {split_address(entry["address"])[1] for entry in local}
    ports = (port for port in range(FIRST_PORT, 2**16) if port not in taken)
    for entry in unplaced:
        entry.pop("bind", None)
        in_cluster = f"{service_name(entry['id'])}:{FIRST_PORT}"
        entry["address"] = in_cluster if in_pods else f"127.0.0.1:{next(ports)}"
    if not unplaced:
        return None
    place = "in one Kubernetes namespace" if in_pods else "on one machine"
    return f"No peer has an address that another device could dial, so all must run {place}."
