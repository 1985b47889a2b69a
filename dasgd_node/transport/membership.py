"""The list of peers that a network follows: its topology's, until the operator signs another."""

import hashlib
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dasgd_node.topology.agreement import differences, layout_settings, run_settings
from dasgd_node.topology.layout import Layout
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.revocation import Key
from dasgd_node.transport.tls import OPERATOR, Identity

log = logging.getLogger("dasgd")

FORMAT = 1
# A list and the rest of a handshake fit in one frame.
MAX_LIST_BYTES = 2 * 1024 * 1024
_PURPOSE = b"dasgd list of peers\n"


class PeerList(BaseModel):
    """What the operator signs. Nodes take `layout` and `quorum` from it, and no other setting."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    number: int = Field(ge=0, lt=2**53)
    # Seconds since 1970. Of two lists with one number, the later stands.
    issued: float = 0
    # These only say which network it is for. `run` is empty if that had not begun.
    run: str = ""
    settings: dict[str, str]
    layout: Layout
    quorum: int | None = Field(default=None, ge=1)
    # All ids that have been taken off the list, and all keys that have been revoked.
    removed: list[str] = []
    revoked: list[Key] = []


class _Envelope(BaseModel):
    format: int = Field(ge=1, le=FORMAT)
    list: str
    certificate: str
    signature: str = Field(pattern="^([0-9a-f]{2})+$")


@dataclass(frozen=True)
class SignedList:
    """A list, and the bytes in which it travels and is stored. A topology's own has none."""

    peers: PeerList
    raw: bytes = b""

    @classmethod
    def sign(cls, peers: PeerList, operator: Identity) -> "SignedList":
        text = peers.model_dump_json(exclude_defaults=True)
        envelope = _Envelope(
            format=FORMAT,
            list=text,
            certificate=operator.certificate.decode(),
            signature=operator.sign(_PURPOSE + text.encode()).hex(),
        )
        return cls(peers, envelope.model_dump_json(indent=2).encode() + b"\n")

    @classmethod
    def read(cls, raw: bytes, checker: Identity | None) -> "SignedList":
        """Raises ValueError, whose text completes "it ...". Only a `checker` sees who signed."""
        if len(raw) > MAX_LIST_BYTES:
            raise ValueError(f"is larger than the {MAX_LIST_BYTES:,} bytes that a list may be")
        try:
            envelope = _Envelope.model_validate_json(raw)
        except ValidationError:
            raise ValueError("is not a signed list of peers that this release reads") from None
        if checker:
            message, signature = _PURPOSE + envelope.list.encode(), envelope.signature
            try:
                certificate = envelope.certificate.encode()
                checker.verify(OPERATOR, certificate, message, bytes.fromhex(signature))
            except ValueError as error:
                raise ValueError(f"is not signed by this network's operator: {error}") from None
        try:
            return cls(PeerList.model_validate_json(envelope.list), raw)
        except ValidationError as error:
            raise ValueError(f"is not a valid list: {error.errors()[0]['msg']:.200}") from None

    @property
    def rank(self) -> tuple[int, float, int]:
        return self.peers.number, self.peers.issued, self.edition

    @cached_property
    def edition(self) -> int:
        """Goes into the view's name."""
        digest = hashlib.blake2b(self.raw, digest_size=8).digest()
        return int.from_bytes(digest, "big") if self.raw else 0


class Outdated(ValueError):
    """A list is sound, and older than the one that is followed."""


class Membership:
    """Owns `current`, which only a newer list replaces, and which `save` is handed before that.

    Without an `identity`, as among simulated peers, the list cannot change.
    """

    def __init__(
        self,
        topology: Topology,
        identity: Identity | None = None,
        stored: SignedList | None = None,
        save: Callable[[SignedList], None] = lambda signed: None,
    ) -> None:
        self.identity, self._save = identity, save
        # Set once this peer belongs to a run.
        self.run = ""
        self.settings: Mapping[str, str] = run_settings(topology)
        self.of_the_file: Mapping[str, str] = layout_settings(topology) | {
            "network.quorum": str(topology.quorum)
        }
        own = PeerList.model_construct(
            number=0, settings=dict(self.settings), layout=topology, quorum=topology.network.quorum
        )
        self.current = stored or SignedList(own)
        self._taking = threading.Lock()
        if identity:
            identity.revoked.update(self.current.peers.revoked)

    @property
    def layout(self) -> Layout:
        return self.current.peers.layout

    def take(self, raw: bytes) -> bool:
        """Follow a list. False if it is followed already. A ValueError completes "it ..."."""
        with self._taking:
            if raw and raw == self.current.raw:
                return False
            if self.identity is None:
                raise ValueError("cannot be checked without certificates")
            signed = SignedList.read(raw, self.identity)
            peers, held = signed.peers, self.current.peers.number
            if changed := differences("the list", peers.settings, "the run", self.settings):
                raise ValueError(f"is not for this run, whose settings cannot change ({changed})")
            if signed.rank < self.current.rank or not peers.number:
                raise Outdated(f"has the number {peers.number}, and is older than list {held}")
            if peers.run and self.run and peers.run != self.run:
                raise ValueError("was signed for another run")
            self._save(signed)
            self.identity.revoked.update(peers.revoked)
            self.current = signed
            return True

    def shuts_out(self, peer: str, key: str, in_run: bool) -> str | None:
        """Why `peer` must leave for good, if that is so.

        A removed id that is in no run may be a newcomer, whose list has yet to arrive here.
        """
        peers, revoked = self.current.peers, self.identity and key in self.identity.revoked
        if peer not in peers.layout.ids and peer in peers.removed and (in_run or revoked):
            return f"{peer} has been removed from the network"
        return f"the key of {peer} has been revoked" if revoked else None
