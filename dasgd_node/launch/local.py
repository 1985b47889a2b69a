"""A topology rewritten for one machine: loopback ports and throwaway certificates."""

import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.errors import StorageError
from dasgd_node.node.folder import replace_json, storing
from dasgd_node.topology.peers import is_loopback
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.schema import Topology

# Exists while a launch runs, so that `status` and `stop` can find its nodes.
LIVE_TOPOLOGY = Path(".live", "topology.yaml")


@contextmanager
def localised(topology: Topology, out: Path) -> Iterator[Topology]:
    """Loopback addresses are kept, and so are certificates that `dasgd certs` has made."""
    live = (out / LIVE_TOPOLOGY).absolute()
    with ExitStack() as stack:
        with storing(out):
            out.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(out / ".lock", timeout=0))
            except Timeout:
                raise StorageError(f"{out} is in use by a launch that is still running") from None
            shutil.rmtree(live.parent, ignore_errors=True)
            live.parent.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, live.parent, ignore_errors=True)
            certs = topology.resolve(topology.network.certs)
            if not all((certs / f"{peer}.key").exists() for peer in topology.ids):
                make_certificates(certs := live.parent / "certs", topology.ids)
        document = topology.model_dump(mode="json", exclude_unset=True)
        document.setdefault("network", {})["certs"] = str(certs)
        for peer in document["peers"]:
            peer.pop("bind", None)
            if not is_loopback(peer.get("address", "elsewhere:1")):
                peer["address"] = f"127.0.0.1:{_free_port(stack)}"
        replace_json(live, document)
        yield parse_topology(document, topology.folder)


def _free_port(stack: ExitStack) -> int:
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    # Linux lets the node listen on a port that is held like this, and keeps it from all others.
    if sys.platform != "linux":
        holder.close()
    return port
