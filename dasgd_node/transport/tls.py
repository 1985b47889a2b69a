"""A peer's certificate, key and authority. There is no mode without them."""

import datetime
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from dasgd_node.errors import InputError

OPERATOR = "operator"


def certified_name(holder: str) -> str:
    """The DNS name in the certificate of a peer or the operator. It is never resolved."""
    return f"{holder.lower()}.dasgd.internal"


@dataclass(frozen=True)
class Identity:
    """PEM files, as gRPC takes them."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, folder: Path, holder: str) -> "Identity":
        """Read and check the files, since TLS itself would only say that a handshake failed."""
        paths = folder / "ca.crt", folder / f"{holder}.crt", folder / f"{holder}.key"
        try:
            identity = cls(*(path.read_bytes() for path in paths))
        except OSError as error:
            raise InputError(
                f"cannot read {error.filename}: {error.strerror}; make it with `dasgd certs`"
            ) from None
        try:
            identity._check(holder)
        except (ValueError, TypeError, x509.ExtensionNotFound) as error:
            raise InputError(f"cannot use {paths[1]} and its key: {error}") from None
        return identity

    def _check(self, holder: str) -> None:
        certificate = x509.load_pem_x509_certificate(self.certificate)
        now = datetime.datetime.now(datetime.UTC)
        if now > certificate.not_valid_after_utc:
            raise ValueError(f"it expired on {certificate.not_valid_after_utc:%Y-%m-%d}")
        if now < certificate.not_valid_before_utc:
            raise ValueError("it is not valid yet; check this device's clock")
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        if names.value.get_values_for_type(x509.DNSName) != [certified_name(holder)]:
            raise ValueError(f"it must name {certified_name(holder)} alone")
        if load_pem_private_key(self.key, None).public_key() != certificate.public_key():
            raise ValueError("the key belongs to another certificate")
        try:
            certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(self.authority))
        except (ValueError, InvalidSignature):
            raise ValueError("it comes from another authority than ca.crt") from None
