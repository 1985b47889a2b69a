import shutil
import subprocess

import pytest
from cryptography import x509

from dasgd_node.topology.reading import load_topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.operating import Operator
from dasgd_node.transport.tls import Identity
from tests.harness import dasgd, listening, ring, with_addresses, write_topology

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")


@pytest.fixture
def path(tmp_path):
    return write_topology(tmp_path, with_addresses(ring(2)))


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def changed(before, folder):
    now = content(folder)
    return {name for name in {*before, *now} if before.get(name) != now.get(name)}


def openssl(folder, *commands):
    for command in commands:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


def operator_reaches_n0(path):
    topology = load_topology(path)
    endpoint, _ = listening(topology, "n0")
    try:
        return isinstance(Operator(topology, 60).status()["n0"], pb.StatusReply)
    finally:
        endpoint.close()


def test_keys_are_private_and_a_second_run_adds_only_what_is_missing(path, tmp_path):
    certs = tmp_path / "certs"
    assert dasgd("certs", path, umask=0).returncode == 0
    modes = {key.name: key.stat().st_mode & 0o777 for key in certs.glob("*.key")}
    assert modes == dict.fromkeys(["ca.key", "operator.key", "n0.key", "n1.key"], 0o600)
    assert operator_reaches_n0(path)

    before = content(certs)
    (certs / "n1.crt").unlink()
    write_topology(tmp_path, ring(3))
    assert dasgd("certs", path).returncode == 0
    assert changed(before, certs) == {"n1.crt", "n2.crt", "n2.key"}

    before = content(certs)
    assert dasgd("certs", path, "--renew", "--id", "n0", "--days", 10).returncode == 0
    assert changed(before, certs) == {"n0.crt"}
    expiry = {peer: Identity.load(certs, peer).expires for peer in ("n0", "n1", "n2")}
    assert round((expiry["n2"] - expiry["n0"]).total_seconds() / 86400) == 815


@pytest.mark.parametrize(("lost", "told"), [("ca.crt", "restore it"), ("ca.key", "--ca-key")])
def test_half_an_authority_is_never_replaced(path, tmp_path, lost, told):
    dasgd("certs", path)
    (tmp_path / "certs" / lost).unlink()
    before = content(tmp_path / "certs")
    result = dasgd("certs", write_topology(tmp_path, ring(3)), "--id", "n2")
    assert (result.returncode, told in result.stderr) == (2, True)
    assert content(tmp_path / "certs") == before


def test_a_key_made_on_the_device_never_travels(path, tmp_path):
    device, certs = tmp_path / "device", tmp_path / "certs"
    device.mkdir()
    dasgd("certs", path)
    former = (certs / "n1.key").read_bytes()
    assert dasgd("certs", shutil.copy(path, device), "--id", "n1", "--request").returncode == 0
    assert set(content(device / "certs")) == {"n1.key", "n1.csr"}

    request = device / "certs" / "n1.csr"
    assert dasgd("certs", path, "--id", "n1", "--sign", request).returncode == 0
    assert [key.read_bytes() for key in certs.glob("n1.key*")] == [former]
    assert dasgd("certs", path, "--renew").returncode == 0
    assert not (certs / "n1.key").exists()
    for name in ("ca.crt", "n1.crt"):
        shutil.copy(certs / name, device / "certs")
    Identity.load(device / "certs", "n1")
    assert "the key of n1.crt" in dasgd("certs", path, "--id", "n0", "--sign", request).stderr


@needs_openssl
def test_a_request_gets_the_topologys_name_whatever_it_asks_for(path, tmp_path):
    openssl(
        tmp_path,
        "req -new -newkey rsa:2048 -nodes -keyout k -out greedy.csr -subj /CN=operator "
        "-addext subjectAltName=DNS:operator.dasgd.internal -addext basicConstraints=CA:TRUE",
        "req -new -newkey rsa:1024 -nodes -keyout k -out weak.csr -subj /CN=n1",
    )
    assert dasgd("certs", path, "--id", "n0", "--sign", tmp_path / "greedy.csr").returncode == 0
    signed = x509.load_pem_x509_certificate((tmp_path / "certs" / "n0.crt").read_bytes())
    extension = signed.extensions.get_extension_for_class
    assert list(extension(x509.SubjectAlternativeName).value) == [x509.DNSName("n0.dasgd.internal")]
    assert signed.subject.rfc4514_string() == "CN=n0"
    assert not extension(x509.BasicConstraints).value.ca

    for options, told in (
        (("--id", "n1", "--sign", tmp_path / "weak.csr"), "2048 bits or more"),
        (("--id", "n1", "--sign", path), "is not a signing request"),
        (("--id", "n9", "--sign", tmp_path / "greedy.csr"), "no peer has the id 'n9'"),
        (("--sign", tmp_path / "greedy.csr"), "--id"),
    ):
        result = dasgd("certs", path, *options)
        assert (result.returncode, told in result.stderr) == (2, True), result.stderr


@needs_openssl
def test_an_encrypted_rsa_intermediate_signs_without_its_key_being_copied(path, tmp_path):
    openssl(
        tmp_path,
        "req -x509 -newkey rsa:2048 -nodes -keyout root.key -out root.crt -subj /CN=root",
        "req -x509 -CA root.crt -CAkey root.key -newkey rsa:2048 -passout pass:sesame "
        "-keyout site.key -out site.crt -subj /CN=site -days 20",
    )
    own = ("--ca", tmp_path / "site.crt", "--ca-key")
    assert "passphrase" in dasgd("certs", path, *own, tmp_path / "site.key", input="no\n").stderr
    assert "does not belong" in dasgd("certs", path, *own, tmp_path / "root.key").stderr
    assert dasgd("certs", path, *own, tmp_path / "site.key", input="sesame\n").returncode == 0
    assert not (tmp_path / "certs" / "ca.key").exists()
    assert operator_reaches_n0(path)
    site = x509.load_pem_x509_certificate((tmp_path / "site.crt").read_bytes())
    assert Identity.load(tmp_path / "certs", "n0").expires <= site.not_valid_after_utc

    other = dasgd("certs", path, "--ca", tmp_path / "root.crt", "--ca-key", tmp_path / "root.key")
    assert (other.returncode, "another authority" in other.stderr) == (2, True)
