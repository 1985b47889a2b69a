"""End-to-end encryption between two sites, so that a relay can neither read nor forge a parcel."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, ConfigDict, ValidationError

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.tls import Identity

# What is signed for a public key.
Statement = Callable[[bytes], bytes]


class Offer(BaseModel):
    """A site's public key for one meeting, signed with its certificate's key."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    key: bytes
    certificate: bytes = b""
    signature: bytes = b""

    @classmethod
    def of(
        cls, private: X25519PrivateKey, identity: Identity | None, statement: Statement
    ) -> "Offer":
        own = cls(key=private.public_key().public_bytes_raw())
        if identity:
            own.certificate, own.signature = identity.certificate, identity.sign(statement(own.key))
        return own

    def require_from(self, peer: str, identity: Identity | None, statement: Statement) -> None:
        """Raises ValueError unless `peer` signed it. Without an `identity`, nobody signs."""
        if identity:
            identity.verify(peer, self.certificate, statement(self.key), self.signature)


class Seals:
    """One site's keys for one meeting, one for each direction to each site behind a relay.

    A key is new at every meeting, so a parcel's sequence number serves as its nonce.
    `identity` is None only where all peers are threads of one process.
    """

    def __init__(self, me: str, view: int, identity: Identity | None) -> None:
        self._me, self._view, self._identity = me, view, identity
        self._private = X25519PrivateKey.generate()
        self._ciphers: dict[tuple[str, str], AESGCM] = {}
        own = Offer.of(self._private, identity, partial(self._statement, me))
        self.offer = own.model_dump_json().encode()

    def agree(self, peer: str, offer: bytes) -> None:
        """Raises ValueError unless `peer` made the offer."""
        try:
            theirs = Offer.model_validate_json(offer)
        except ValidationError:
            raise ValueError("it cannot be read") from None
        theirs.require_from(peer, self._identity, partial(self._statement, peer))
        secret = self._private.exchange(X25519PublicKey.from_public_bytes(theirs.key))
        for way in ((self._me, peer), (peer, self._me)):
            info = json.dumps(["dasgd seal", *way]).encode()
            self._ciphers[way] = AESGCM(HKDF(hashes.SHA256(), 32, None, info).derive(secret))

    def seal(self, header: pb.Header, data: memoryview) -> memoryview:
        cipher = self._ciphers[self._me, header.target]
        return memoryview(cipher.encrypt(_nonce(header), data.tobytes(), _bound(header)))

    def open(self, header: pb.Header, data: memoryview) -> np.ndarray:
        """A ValueError completes "it ..."."""
        cipher = self._ciphers[header.source, self._me]
        try:
            plain = cipher.decrypt(_nonce(header), data.tobytes(), _bound(header))
        except InvalidTag:
            raise ValueError("sent a parcel whose seal is broken, or a relay changed it") from None
        return np.frombuffer(plain, np.uint8).copy()

    def _statement(self, peer: str, key: bytes) -> bytes:
        return json.dumps(["dasgd sealing key", self._view, peer, key.hex()]).encode()


def _nonce(header: pb.Header) -> bytes:
    return header.sequence.to_bytes(12, "big")


def _bound(header: pb.Header) -> bytes:
    """What a relay can read of a parcel, and must not change."""
    return f"{header.view} {header.votes} {header.tag}".encode()
