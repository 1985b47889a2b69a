"""Secret randomness: noise that no one else knows, and masks that cancel in pairs."""

import itertools
import json
import os
from functools import partial

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from dasgd_node.collectives.sum import Mask
from dasgd_node.collectives.trees import all_gather
from dasgd_node.errors import InputError
from dasgd_node.transport.group import Group
from dasgd_node.transport.seals import Offer
from dasgd_node.transport.tls import Identity

# A member masks with at least this many on each side of it in the members' list.
LEAST_REACH = 4


def secret_normal(count: int) -> Tensor:
    """Standard normal float64 values, from a key that the operating system draws for each call."""
    words = _keystream(os.urandom(32), 8 * count).view("<u8") >> np.uint64(12)
    uniform = torch.from_numpy(words.view(np.int64)).double().add_(0.5).mul_(2.0**-52)
    return torch.special.ndtri(uniform, out=uniform)


class Masks:
    """Holds the secrets that this member shares with its partners, for one meeting of one view.

    Making one is a collective call. The partners form a graph that no `colluders` members can
    cut, so all that they can unmask is the sum of the others.
    """

    def __init__(self, group: Group, colluders: int, identity: Identity | None) -> None:
        members, me, private = group.members, group.me, X25519PrivateKey.generate()
        own = Offer.of(private, identity, partial(_statement, group, me))
        offers = all_gather(group, "keys", own, Offer)
        reach, place = max(LEAST_REACH, colluders // 2 + 1), members.index(me)
        partners = {members[(place + step) % len(members)] for step in range(-reach, reach + 1)}
        # For each partner, whether this member adds the pair's mask or takes it away.
        self._secrets: list[tuple[bool, bytes]] = []
        # Every offer is checked, since a member that was made up would thin out the noise.
        for peer, offer in offers.items():
            try:
                offer.require_from(peer, identity, partial(_statement, group, peer))
                if peer in partners - {me}:
                    secret = private.exchange(X25519PublicKey.from_public_bytes(offer.key))
                    self._secrets.append((me < peer, secret))
            except ValueError as error:
                raise InputError(
                    f"the masking key of {peer} cannot be trusted, so no sum was sent: {error}"
                ) from None
        self._view, self._sums = group.view, itertools.count()

    def fresh(self, context: str) -> Mask:
        """The masks of the next sum. They cancel only if all members give the same `context`."""
        return partial(self._add, f"{self._view} {next(self._sums)} {context}")

    def _add(self, context: str, piece: str, integers: np.ndarray) -> None:
        for adds, secret in self._secrets:
            info = f"dasgd mask {context} {piece}".encode()
            key = HKDF(hashes.SHA256(), 32, None, info).derive(secret)
            mask = _keystream(key, integers.nbytes).view(integers.dtype)
            (np.add if adds else np.subtract)(integers, mask, out=integers)


def _statement(group: Group, peer: str, key: bytes) -> bytes:
    return json.dumps(["dasgd masking key", group.view, group.members, peer, key.hex()]).encode()


def _keystream(key: bytes, size: int) -> np.ndarray:
    """AES-256 in counter mode. No key is used twice, so the counter starts at zero."""
    encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(encryptor.update(bytes(size)), np.uint8)
