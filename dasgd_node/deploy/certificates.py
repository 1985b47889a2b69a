"""A folder of certificates and keys. No key in it is ever overwritten or deleted."""

import getpass
import os
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding

from dasgd_node.deploy.authority import Authority, PrivateKey, name_of, new_key
from dasgd_node.errors import InputError
from dasgd_node.node.folder import replace_file
from dasgd_node.transport.revocation import REVOKED, read_revoked, revoked_file
from dasgd_node.transport.tls import OPERATOR, fault, key_of, reading_pem

VALID_DAYS = 825
PEM = serialization.Encoding.PEM


def make_certificates(folder: Path, peers: Iterable[str]) -> None:
    """Give `folder` whatever it lacks: an authority, and keys for `peers` and the operator."""
    certificates = Certificates(folder)
    for holder in [*peers, OPERATOR]:
        certificates.provide(holder)


class Certificates:
    """Methods say what they did. `ca` and `ca_key` name an authority that is kept elsewhere."""

    def __init__(
        self,
        folder: Path,
        days: int = VALID_DAYS,
        ca: Path | None = None,
        ca_key: Path | None = None,
    ) -> None:
        self._folder, self._days, self._ca_key = folder, days, ca_key
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if ca:
            self._adopt(ca)

    def provide(self, holder: str) -> str:
        """Issue a certificate unless there is one. A revoked key gives way to a new one."""
        if (held := self._certificate(holder)) and key_of(held) in self.revoked:
            return self.replace(holder)
        if held is None:
            authority = self._authority
            return self._issue(authority, holder, self._own_key(holder).public_key(), "issued")
        if why := fault(held, holder, read_chain(self._folder / "ca.crt")):
            return f"kept, but {why}"
        return f"kept, valid until {held.not_valid_after_utc:%Y-%m-%d}"

    def renew(self, holder: str) -> str:
        """Certify the same key again, so that only the certificate has to travel."""
        if (held := self._certificate(holder)) is None or key_of(held) in self.revoked:
            return self.provide(holder)
        return self._issue(self._authority, holder, held.public_key(), "renewed")

    @property
    def revoked(self) -> set[str]:
        return read_revoked(self._folder / REVOKED)

    def key(self, holder: str) -> str | None:
        """The digest of the key that `holder`'s certificate is for, if that is here."""
        held = self._certificate(holder)
        return key_of(held) if held else None

    def revoke(self, keys: Iterable[str]) -> None:
        if (after := self.revoked.union(keys)) != self.revoked:
            replace_file(self._folder / REVOKED, revoked_file(after))

    def replace(self, holder: str) -> str:
        """Revoke the holder's key, and issue a certificate for a new one."""
        if (lost := self.key(holder)) is None:
            raise InputError(f"{self._folder / holder}.crt is not there, so its key is not known")
        authority = self._authority
        self.revoke([lost])
        self._set_key_aside(holder)
        done = self._issue(authority, holder, self._own_key(holder).public_key(), "issued")
        return f"its former key is revoked; a new one is {done}"

    def request(self, holder: str) -> Path:
        """Write a signing request for the holder's key, which is made if there is none."""
        draft = x509.CertificateSigningRequestBuilder().subject_name(name_of(holder))
        path = self._folder / f"{holder}.csr"
        replace_file(path, draft.sign(self._own_key(holder), hashes.SHA256()).public_bytes(PEM))
        return path

    def sign(self, holder: str, path: Path) -> str:
        """Certify a request's key as `holder`. Nothing else is taken from the request."""
        with reading_pem(path, "a signing request") as content:
            request = x509.load_pem_x509_csr(content)
            key, genuine = request.public_key(), request.is_signature_valid
        if not genuine:
            raise InputError(f"{path} was not signed by the key in it; make the request again")
        for other in self._folder.glob("*.crt"):
            if other.stem != holder and read_chain(other)[0].public_key() == key:
                raise InputError(f"{path} is for the key of {other.name}; check --id")
        older, former = self._folder / f"{holder}.key", self._certificate(holder)
        replaced = older.exists() and self._own_key(holder).public_key() != key
        certificate = self._authority.issue(holder, key, self._days)
        if key_of(certificate) in self.revoked:
            raise InputError(
                f"{path} is for a revoked key; move {holder}.key away there, and ask again"
            )
        if retired := former is not None and former.public_key() != key:
            self.revoke(filter(None, [self.key(holder)]))
        done = self._keep(holder, certificate, "signed") + "; its former key is revoked" * retired
        if replaced:
            done += f", and is now {self._set_key_aside(holder)}"
        return done

    def _set_key_aside(self, holder: str) -> str:
        """Left in place, it would be bundled with a certificate that it does not match."""
        older = self._folder / f"{holder}.key"
        aside = older.with_name(f"{older.name}.replaced-{x509.random_serial_number() % 16**8:08x}")
        if older.exists():
            older.rename(aside)
        return aside.name

    def _issue(self, authority: Authority, holder: str, key: object, verb: str) -> str:
        return self._keep(holder, authority.issue(holder, key, self._days), verb)

    def _keep(self, holder: str, certificate: x509.Certificate, verb: str) -> str:
        write_chain(self._folder / f"{holder}.crt", [certificate])
        return f"{verb}, valid until {certificate.not_valid_after_utc:%Y-%m-%d}"

    def _certificate(self, holder: str) -> x509.Certificate | None:
        path = self._folder / f"{holder}.crt"
        return read_chain(path)[0] if path.exists() else None

    def _own_key(self, holder: str) -> PrivateKey:
        path = self._folder / f"{holder}.key"
        if not path.exists():
            _write_key(path, new_key())
        if not isinstance(key := _read_key(path), PrivateKey):
            raise InputError(f"{path} must be an RSA or ECDSA key")
        return key

    def _adopt(self, ca: Path) -> None:
        """Take the certificates of the user's authority, but never a key in the same file."""
        chain, own = read_chain(ca), self._folder / "ca.crt"
        if own.exists() and read_chain(own) != chain:
            raise InputError(f"{own} is another authority than {ca}; set another `network.certs`")
        self._authority = Authority.existing(chain, _read_key(self._ca_key or ca))
        if not own.exists():
            write_chain(own, chain)

    @cached_property
    def _authority(self) -> Authority:
        """Read only when something must be signed, so that the key can be kept offline."""
        path, key_path = self._folder / "ca.crt", self._ca_key or self._folder / "ca.key"
        if path.exists():
            if not key_path.exists():
                raise InputError(
                    f"signing needs the authority's key, and {key_path} is not there; "
                    "name it with --ca-key, or run this where the authority is kept"
                )
            return Authority.existing(read_chain(path), _read_key(key_path))
        if self._ca_key or key_path.exists() or any(self._folder.glob("*.crt")):
            raise InputError(
                f"{path} is missing, and a new authority would not match the rest; "
                "restore it (every device has a copy) or name it with --ca"
            )
        authority = Authority.new()
        _write_key(key_path, authority.key)
        write_chain(path, [authority.certificate])
        return authority


def _read_key(path: Path) -> PrivateKeyTypes:
    with reading_pem(path, "a private key") as content:
        if b"ENCRYPTED" not in content:
            return serialization.load_pem_private_key(content, None)
        prompt = f"Passphrase for {path}: "
        typed = getpass.getpass(prompt) if sys.stdin.isatty() else sys.stdin.readline()
        try:
            return serialization.load_pem_private_key(content, typed.rstrip("\n").encode())
        except (ValueError, TypeError):
            raise InputError(f"{path} is encrypted; type or pipe in the right passphrase") from None


def _write_key(path: Path, key: PrivateKey) -> None:
    form = serialization.PrivateFormat.PKCS8
    write_private(path, key.private_bytes(PEM, form, serialization.NoEncryption()))


def write_private(path: Path, content: bytes) -> None:
    """Make a file that only its owner can ever have read. An existing one is an error."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def read_chain(path: Path) -> list[x509.Certificate]:
    """The certificates in a PEM file. Any key beside them is left behind."""
    with reading_pem(path, "a certificate") as content:
        return x509.load_pem_x509_certificates(content)


def write_chain(path: Path, chain: list[x509.Certificate]) -> None:
    replace_file(path, b"".join(item.public_bytes(Encoding.PEM) for item in chain))
