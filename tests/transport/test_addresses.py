import contextlib
import socket
import socketserver
import threading

import pytest

from dasgd_node.errors import InputError
from dasgd_node.topology.reading import parse_topology
from tests.deploy.running import prepared, running
from tests.harness import ROOT, free_ports, ring, summary


@contextlib.contextmanager
def router(inner_port):
    """Forwards a port of its own to `inner_port`. Gives that port and the connections it took."""
    callers = []

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def forward(outer, caller, _):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", inner_port)) as s:
            callers.append(caller)
            threading.Thread(target=carry, args=(s, outer), daemon=True).start()
            carry(outer, s)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1], callers
        finally:
            server.shutdown()


def test_a_node_that_only_dials_out_trains_with_peers_at_every_kind_of_address(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    name, six, inner = free_ports(3)
    with router(inner) as (outer, callers):
        # The hub cannot be dialled, so each edge comes up through the address under test.
        peers = [
            {"id": "hub", "listen": False},
            {"id": "By_IP"},
            {"id": "named", "address": f"localhost:{name}"},
            {"id": "six", "address": f"[::1]:{six}"},
            {"id": "routed", "address": f"127.0.0.1:{outer}", "bind": f"127.0.0.1:{inner}"},
        ]
        path = prepared(tmp_path, ring(peers=peers, graph="star", training={"iterations": 20}))
        with running(path) as network:
            network.until_paused()
            _, port = network.topology.peer("hub").address.split(":")
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", int(port)))
            network.finish()
    assert callers
    ids = network.topology.ids
    assert len({(network.out / peer / "model.safetensors").read_bytes() for peer in ids}) == 1
    took_part = summary(network.out / "hub")["took_part"]
    assert {peer: part["iterations"] for peer, part in took_part.items()} == dict.fromkeys(ids, 20)


@pytest.mark.parametrize(
    ("first", "told"),
    [
        ({"listen": False}, "a and b are neighbours but both have `listen: false`"),
        ({"address": "0.0.0.0:50051"}, "neighbours cannot dial '0.0.0.0:50051'"),
        ({"address": "[::]:50051"}, "neighbours cannot dial"),
        ({"address": "::1:50051"}, "is not host:port"),
        ({"bind": "50051"}, "is not host:port"),
    ],
)
def test_an_edge_that_nobody_could_dial_is_a_validation_error(first, told):
    with pytest.raises(InputError, match=told):
        parse_topology(ring(peers=[{"id": "a", **first}, {"id": "b", "listen": False}]), ROOT)
