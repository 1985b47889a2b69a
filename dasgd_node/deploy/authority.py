"""The authority that signs a network's certificates: a new one, or the user's own."""

import datetime
import secrets
from contextlib import suppress
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dasgd_node.errors import InputError
from dasgd_node.transport.tls import certified_name, out_of_date

AUTHORITY_DAYS = 3650
# Devices without a battery-backed clock often run behind.
BACKDATED = datetime.timedelta(days=2)
PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def name_of(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: PrivateKey

    @classmethod
    def new(cls) -> "Authority":
        # A name of its own lets TLS tell another network's authority from a bad signature.
        key, name = new_key(), name_of(f"dasgd authority {secrets.token_hex(4)}")
        draft = (
            _draft(name, name, key.public_key(), AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
        )
        return cls(draft.sign(key, hashes.SHA256()), key)

    @classmethod
    def existing(cls, chain: list[x509.Certificate], key: object) -> "Authority":
        """The certificate in `chain` that `key` belongs to. It may be an intermediate."""
        if not isinstance(key, PrivateKey):
            raise InputError("the authority's key must be RSA or ECDSA")
        own = next((item for item in chain if item.public_key() == key.public_key()), None)
        if own is None:
            raise InputError("the authority's key does not belong to its certificate")
        if why := out_of_date(own):
            raise InputError(f"the authority's certificate {why}")
        with suppress(x509.ExtensionNotFound):
            if own.extensions.get_extension_for_class(x509.BasicConstraints).value.ca:
                return cls(own, key)
        raise InputError("the authority's certificate may not sign others: it lacks CA:TRUE")

    def issue(self, holder: str, key: object, days: int) -> x509.Certificate:
        """A certificate that names `holder` alone, for the public key `key`."""
        if not _is_strong(key):
            raise InputError(
                f"the key of {holder} must be ECDSA on P-256 or P-384, or RSA of 2048 bits or more"
            )
        assert isinstance(key, PublicKey)
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        names = x509.SubjectAlternativeName([x509.DNSName(certified_name(holder))])
        left = self.certificate.not_valid_after_utc - datetime.datetime.now(datetime.timezone.utc)
        days_left = left / datetime.timedelta(days=1)
        return (
            _draft(name_of(holder), self.certificate.subject, key, min(days, days_left))
            .add_extension(names, critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .sign(self.key, hashes.SHA256())
        )


def _is_strong(key: object) -> bool:
    if isinstance(key, ec.EllipticCurvePublicKey):
        return isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1)
    return isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048


def _draft(
    subject: x509.Name, issuer: x509.Name, key: PublicKey, days: float
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.timezone.utc).replace(tzinfo=None)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - BACKDATED,
        not_valid_after=now + datetime.timedelta(days=days),
    )


def _usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
