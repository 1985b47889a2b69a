"""A site's or a relay's place on gRPC, and what it keeps on disk of its network's peers."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from dasgd_node.errors import DasgdError, DivergedError, InputError, StorageError
from dasgd_node.node.folder import MEMBERSHIP, replace_file, state_folder, storing
from dasgd_node.topology.agreement import layout_settings
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.calls import Calls
from dasgd_node.transport.endpoint import Endpoint
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.membership import Membership, SignedList
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.revocation import REVOKED, read_revoked, revoked_file
from dasgd_node.transport.tls import Identity

log = logging.getLogger("dasgd")

# All members reach some errors together. Leaving at once would void the exchange that tells them.
LAST_ROUND_SECONDS = 1.0
LOCK_SECONDS = 5.0


class Participant(Protocol):
    calls: Calls

    def hurry(self) -> None: ...

    def run(self, connect: Callable[[Handshake], None], membership: Membership) -> None: ...


def run_on_grpc(
    node: Participant,
    topology: Topology,
    out: Path,
    mesh: Mesh,
    watch: Callable[[Any], None] = lambda node: None,
    on_failure: Callable[[DasgdError], None] = lambda error: None,
) -> None:
    """`watch` is handed the node before it starts, and `on_failure` an error before it leaves."""
    with ExitStack() as stack:
        try:
            membership = stored_membership(topology, mesh.me, out / mesh.me)
            endpoint = Endpoint(topology, mesh, membership, node.calls, node.hurry)
            stack.enter_context(closing(endpoint))
            watch(node)
            node.run(endpoint.open, membership)
        except DasgdError as error:
            on_failure(error)
            # A peer that was removed may be the one that has to pass the news on.
            if isinstance(error, InputError | DivergedError) and (
                mesh.connections() or mesh.expelled
            ):
                time.sleep(LAST_ROUND_SECONDS)
            raise


def stored_membership(topology: Topology, me: str, folder: Path) -> Membership:
    """A run's list is kept in its folder. Revoked keys outlast runs, so the device keeps them."""
    identity = Identity.load(topology.resolve(topology.network.certs), me)
    path, remembered = folder / MEMBERSHIP, state_folder() / REVOKED
    identity.revoked.update(read_revoked(remembered))

    def save(signed: SignedList) -> None:
        # The list must count at once, whatever the disk does.
        try:
            with storing(path):
                folder.mkdir(parents=True, exist_ok=True)
            replace_file(path, signed.raw)
            _remember(set(signed.peers.revoked), remembered)
        except (DasgdError, Timeout) as error:
            message = "%s, so this device may forget the list of peers or the revoked keys"
            log.warning(message, error, extra={"peer": me})

    stored = _read_list(path)
    if (
        stored
        and me not in stored.peers.layout.ids
        and identity.own_key not in stored.peers.revoked
    ):
        # It was removed, and may since have been added again with this key.
        stored = None
    if stored and layout_settings(stored.peers.layout) != layout_settings(topology):
        message = "following list %d of the peers from %s, and not the topology file's"
        log.info(message, stored.peers.number, path, extra={"peer": me})
    return Membership(topology, identity, stored, save)


def _read_list(path: Path) -> SignedList | None:
    """Its signature was checked when it came, and the operator's certificate may have expired."""
    try:
        with storing(path, "read"):
            return SignedList.read(path.read_bytes(), None) if path.is_file() else None
    except ValueError as error:
        raise StorageError(
            f"{path} {error}; move it away, and the node takes its neighbours' list"
        ) from None


def _remember(keys: set[str], path: Path) -> None:
    if keys - read_revoked(path):
        with storing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Nodes on one machine share the file.
            with FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
                replace_file(path, revoked_file(keys | read_revoked(path)))
