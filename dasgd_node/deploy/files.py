"""Files of keys and certificates."""

import os
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from dasgd_node.node.folder import replace_file
from dasgd_node.transport.tls import reading_pem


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
