"""AES-GCM encryption of what goes through Redis."""

import itertools
import os
import secrets
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12
_cipher = lru_cache(maxsize=256)(AESGCM)
_nonces: "itertools.count[int]"


def _restart_nonces() -> None:
    """Counting on from a random start never repeats in one process, and costs no system call."""
    global _nonces
    _nonces = itertools.count(secrets.randbits(8 * _NONCE_BYTES - 1))


_restart_nonces()
# A forked child would otherwise repeat its parent's nonces, under the same keys.
os.register_at_fork(after_in_child=_restart_nonces)


def encrypt(secret: bytes, plaintext: bytes, label: bytes) -> bytes:
    """`label` says what it is and whose, so that it cannot be passed off as anything else."""
    nonce = next(_nonces).to_bytes(_NONCE_BYTES)
    return nonce + _cipher(secret).encrypt(nonce, plaintext, label)


def decrypt(secret: bytes, encrypted: bytes | memoryview, label: bytes) -> bytes | None:
    """None if it is corrupt or forged."""
    view = memoryview(encrypted)
    try:
        return _cipher(secret).decrypt(view[:_NONCE_BYTES], view[_NONCE_BYTES:], label)
    except (InvalidTag, ValueError):
        return None
