"""Seeds derived from names and positions, so that no generator's state ever needs saving."""

import hashlib
import secrets


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on `parts` alone, in any process and on any machine."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def draw_seed() -> int:
    """A fresh seed, short enough for a person to copy."""
    return secrets.randbelow(2**31)
