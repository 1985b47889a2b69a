"""The peers' addresses in a bundle. Without addresses of their own, peers share one place."""

from typing import Any

from dasgd_node.deploy.bundles.bundle import service_name
from dasgd_node.errors import InputError
from dasgd_node.topology.peers import is_loopback, split_address

FIRST_PORT = 50051


def place_peers(entries: list[dict[str, Any]], in_pods: bool) -> str | None:
    """Complete `entries`, the peers as plain data. Returns a note if addresses were made up."""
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
