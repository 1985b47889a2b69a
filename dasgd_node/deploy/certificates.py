"""An authority, and one certificate for each peer and for the operator."""

import datetime
import os
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dasgd_node.transport.tls import OPERATOR, certified_name

VALID_DAYS = 825


def make_certificates(folder: Path, peers: Iterable[str]) -> None:
    """Write a new authority and keys into `folder`, which must hold none."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    authority_key = ec.generate_private_key(ec.SECP256R1())
    issuer = _name("dasgd authority")
    authority = _draft(issuer, issuer, authority_key, 3650).add_extension(
        x509.BasicConstraints(ca=True, path_length=0), critical=True
    )
    _write(folder, "ca", authority.sign(authority_key, hashes.SHA256()), authority_key)
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    for holder in [*peers, OPERATOR]:
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.DNSName(certified_name(holder))])
        draft = (
            _draft(_name(holder), issuer, key, VALID_DAYS)
            .add_extension(names, critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        _write(folder, holder, draft.sign(authority_key, hashes.SHA256()), key)


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Devices without a battery-backed clock often run behind.
        not_valid_before=(now - datetime.timedelta(days=2)).replace(tzinfo=None),
        not_valid_after=(now + datetime.timedelta(days=days)).replace(tzinfo=None),
    )


def _write(
    folder: Path, holder: str, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey
) -> None:
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(folder / f"{holder}.key", flags, 0o600), "wb") as file:
        file.write(secret)
    (folder / f"{holder}.crt").write_bytes(certificate.public_bytes(pem))
