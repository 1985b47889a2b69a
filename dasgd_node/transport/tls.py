"""A peer's certificate, key and authority. There is no mode without them."""

import datetime
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_pem_private_key,
)

from dasgd_node.errors import InputError
from dasgd_node.transport.revocation import REVOKED, read_revoked

OPERATOR = "operator"


def certified_name(holder: str) -> str:
    """The DNS name in the certificate of a peer or the operator. It is never resolved."""
    return f"{holder.lower()}.dasgd.internal"


def key_of(certificate: x509.Certificate) -> str:
    """The SHA-256 digest by which a key is revoked, whatever certificates it has been given."""
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(key).hexdigest()


@contextmanager
def reading_pem(path: Path, what: str) -> Iterator[bytes]:
    """The content of a file. A failure to read it, or to parse it in the block, names the file."""
    try:
        yield path.read_bytes()
    except OSError as error:
        mend = "; make it with `dasgd certs`" if isinstance(error, FileNotFoundError) else ""
        raise InputError(f"cannot read {path}: {error.strerror}{mend}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{path} is not {what} in PEM form") from None


def out_of_date(certificate: x509.Certificate) -> str | None:
    """Completes "it ...", if the certificate is not valid now."""
    now = datetime.datetime.now(datetime.timezone.utc)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now < certificate.not_valid_before_utc:
        return f"is not valid yet; check this device's clock, which says {now:%Y-%m-%d}"
    return None


def fault(
    certificate: x509.Certificate, holder: str, authorities: list[x509.Certificate]
) -> str | None:
    """Why TLS would refuse this certificate as `holder`'s, with the mend."""
    renew = f"renew it with `dasgd certs TOPOLOGY --renew --id {holder}`"
    if why := out_of_date(certificate):
        return f"it {why}" + (f"; {renew}" if why.startswith("expired") else "")
    names: list[str] = []
    with suppress(x509.ExtensionNotFound):
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        names = listed.value.get_values_for_type(x509.DNSName)
    if names != [certified_name(holder)]:
        return f"it must name {certified_name(holder)} alone, not {names!a}"
    for authority in authorities:
        with suppress(ValueError, TypeError, InvalidSignature):
            certificate.verify_directly_issued_by(authority)
            return (why := out_of_date(authority)) and f"its authority, ca.crt, {why}"
    return "it comes from another authority than ca.crt; copy both from the same folder"


@dataclass(frozen=True)
class Identity:
    """PEM files, as gRPC takes them, and the revoked keys, which only ever grow in number."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    revoked: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def load(cls, folder: Path, holder: str) -> "Identity":
        """Read and check the files, since TLS itself would only say that a handshake failed."""
        with reading_pem(folder / "ca.crt", "a certificate") as authority:
            authorities = x509.load_pem_x509_certificates(authority)
        with reading_pem(path := folder / f"{holder}.crt", "a certificate") as certificate:
            own = x509.load_pem_x509_certificate(certificate)
            why = fault(own, holder, authorities)
        with reading_pem(folder / f"{holder}.key", "an unencrypted private key") as key:
            if load_pem_private_key(key, None).public_key() != own.public_key():
                why = why or f"{holder}.key belongs to another certificate"
        if key_of(own) in (revoked := read_revoked(folder / REVOKED)):
            why = f"its key is revoked; get another with `dasgd certs TOPOLOGY --id {holder}`"
        if why:
            raise InputError(f"cannot use {path}: {why}")
        return cls(authority, certificate, key, revoked)

    def sign(self, message: bytes) -> bytes:
        key: Any = load_pem_private_key(self.key, None)
        signature: bytes = key.sign(message, *_scheme(key.public_key()))
        return signature

    def verify(self, holder: str, certificate: bytes, message: bytes, signature: bytes) -> str:
        """The key with which `holder`, as this authority knows it, signed. Raises ValueError."""
        theirs = x509.load_pem_x509_certificate(certificate)
        if why := fault(theirs, holder, x509.load_pem_x509_certificates(self.authority)):
            raise ValueError(f"of its certificate, {why}")
        if key_of(theirs) in self.revoked:
            raise ValueError("its key is revoked")
        key: Any = theirs.public_key()
        try:
            key.verify(signature, message, *_scheme(key))
        except InvalidSignature:
            raise ValueError("its signature does not match") from None
        return key_of(theirs)

    @property
    def own_key(self) -> str:
        return key_of(x509.load_pem_x509_certificate(self.certificate))

    @property
    def expires(self) -> datetime.datetime:
        return x509.load_pem_x509_certificate(self.certificate).not_valid_after_utc


def _scheme(key: object) -> tuple[Any, ...]:
    """What signing takes beside the message. Edwards curves take nothing."""
    if isinstance(key, rsa.RSAPublicKey):
        return padding.PSS(
            padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH
        ), hashes.SHA256()
    return (ec.ECDSA(hashes.SHA256()),) if isinstance(key, ec.EllipticCurvePublicKey) else ()
