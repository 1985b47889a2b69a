"""Who is let in. Every client here is the test's own, and calls the test's own nodes."""

import datetime
import shutil
import socket

import grpc
import pytest
import safetensors.torch
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from torch import nn

from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.errors import InputError
from dasgd_node.objective.task import Given
from dasgd_node.topology.peers import split_address
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.channels import SERVICE, explain, open_channel
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.membership import Membership
from dasgd_node.transport.service import MAX_PADDING
from dasgd_node.transport.tls import Identity
from tests.deploy.running import prepared, running
from tests.harness import dasgd, metrics, ring, simulated

Code = grpc.StatusCode
METHODS = ("Exchange", "Probe", "Status", "Stop", "Apply")


def zeroed(*_):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return Given(model=model)


def refusal(channel, method, message=b""):
    """The error of a call. A stream of one message is also a unary call on the wire."""
    with pytest.raises(grpc.RpcError) as caught:
        next(channel.stream_stream(f"/{SERVICE}/{method}")(iter([message]), timeout=60))
    return caught.value


def test_strangers_are_refused_and_training_is_undisturbed(tmp_path):
    document = ring(4, training={"iterations": 30}, network={"peer_timeout": 120})
    certs = prepared(tmp_path, document).parent / "certs"
    make_certificates(tmp_path / "other", ["n1"])
    foreign = Identity.load(tmp_path / "other", "n1")

    with running(tmp_path / "topology.yaml", given=zeroed) as network:
        network.until_paused()
        address = network.topology.peer("n0").address
        links = network.nodes["n0"]._mesh.connections()

        def hello(peer):
            return Handshake(peer, Membership(network.topology)).hello()

        def channel(holder):
            return open_channel(Identity.load(certs, holder), "n0", address)

        authority = (certs / "ca.crt").read_bytes()
        direct = [("grpc.enable_http_proxy", 0)]
        named = [*direct, ("grpc.ssl_target_name_override", "n0.dasgd.internal")]
        for outsider in (
            grpc.insecure_channel(address, direct),
            grpc.secure_channel(address, grpc.ssl_channel_credentials(authority), named),
            open_channel(Identity(authority, foreign.certificate, foreign.key), "n0", address),
        ):
            with outsider:
                for method in METHODS:
                    assert refusal(outsider, method, hello("n1")).code() == Code.UNAVAILABLE

        for holder, method, message, reason in (
            ("n2", "Exchange", hello("n1"), "the certificate names n2"),
            ("n2", "Probe", b"", "not a neighbour"),
            ("n3", "Exchange", hello("n1"), "the certificate names n3"),
            ("operator", "Exchange", hello("n1"), "the certificate names operator"),
            ("operator", "Probe", b"", "not a neighbour"),
            ("n1", "Status", b"", "operator's certificate"),
            ("n1", "Stop", b"", "operator's certificate"),
            ("n1", "Apply", b"", "operator's certificate"),
        ):
            with channel(holder) as member:
                error = refusal(member, method, message)
            assert (error.code(), reason in error.details()) == (Code.PERMISSION_DENIED, True)

        with channel("n2") as member:
            (answer,) = member.stream_stream(f"/{SERVICE}/Exchange")(iter([hello("n2")]), 60)
        assert "not a neighbour" in pb.Frame.FromString(answer).hello.refusal.reason

        with channel("n1") as neighbour:
            for probe in (
                pb.ProbeRequest(reply_bytes=MAX_PADDING + 1).SerializeToString(),
                pb.ProbeRequest(padding=bytes(MAX_PADDING + 1)).SerializeToString(),
                b"\xff",
            ):
                assert refusal(neighbour, "Probe", probe).code() == Code.INVALID_ARGUMENT

        # The dialling end checks the name and the authority too.
        for identity, expected, why in (
            (Identity.load(certs, "n1"), "n2", "names another peer"),
            (foreign, "n0", "another authority"),
        ):
            with open_channel(identity, expected, address) as misled:
                assert why in explain(refusal(misled, "Probe"))

        assert network.nodes["n0"]._mesh.connections() == links
        network.finish()

    simulated(document, tmp_path / "alone", given=zeroed)
    assert [row["members"] for row in metrics(network.out / "n0")] == [4] * 31
    disturbed, alone = (
        safetensors.torch.load_file(out / "n0" / "model.safetensors")
        for out in (network.out, tmp_path / "alone")
    )
    assert alone["1.weight"].abs().max() > 0
    torch.testing.assert_close(disturbed, alone)


def expire(certs):
    old = x509.load_pem_x509_certificate((certs / "n0.crt").read_bytes())
    days = datetime.datetime(2020, 1, 1), datetime.datetime(2021, 1, 1)
    draft = x509.CertificateBuilder(
        old.issuer, old.subject, old.public_key(), 1, *days, list(old.extensions)
    )
    key = serialization.load_pem_private_key((certs / "ca.key").read_bytes(), None)
    pem = draft.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    (certs / "n0.crt").write_bytes(pem)


def from_another_authority(certs):
    make_certificates(certs / "other", ["n0"])
    for name in ("n0.crt", "n0.key"):
        shutil.copy(certs / "other" / name, certs)


def of_another_peer(certs):
    for suffix in ("crt", "key"):
        shutil.copy(certs / f"n1.{suffix}", certs / f"n0.{suffix}")


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (lambda certs: (certs / "n0.crt").unlink(), "n0.crt: No such file"),
        (lambda certs: (certs / "n0.key").unlink(), "n0.key: No such file"),
        (lambda certs: (certs / "ca.crt").unlink(), "ca.crt: No such file"),
        (lambda certs: (certs / "ca.crt").write_text("cut"), "ca.crt is not a certificate"),
        (lambda certs: shutil.copy(certs / "n1.key", certs / "n0.key"), "another certificate"),
        (expire, "expired on 2021-01-01; renew it"),
        (from_another_authority, "another authority"),
        (of_another_peer, "must name n0.dasgd.internal"),
    ],
)
def test_a_node_with_a_bad_certificate_says_so_and_never_listens(tmp_path, damage, told):
    path = prepared(tmp_path, ring(2))
    damage(tmp_path / "certs")
    with pytest.raises(InputError, match=told), running(path, "n0") as network:
        network.finish()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(split_address(network.topology.peer("n0").address))


def test_the_command_exits_2_on_an_expired_certificate_and_renewing_mends_it(tmp_path):
    path = prepared(tmp_path, ring(2))
    expire(tmp_path / "certs")
    result = dasgd("node", path, "--id", "n0", "--out", tmp_path / "out")
    assert (result.returncode, "it expired" in result.stderr) == (2, True)
    assert "n0: kept, but it expired" in dasgd("certs", path).stdout
    assert dasgd("certs", path, "--renew", "--id", "n0").returncode == 0
    Identity.load(tmp_path / "certs", "n0")
