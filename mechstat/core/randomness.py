"""Private random streams. Nothing in mechstat reads or advances a global generator."""

from zlib import crc32

import numpy as np

from mechstat.core.errors import whole_number


def rng_for(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """A generator independent of every other (seed, purpose, index).

    Unlike `seed + step`, no two runs, steps or purposes can land on the same stream.
    """
    key = (crc32(purpose.encode()), index)
    return np.random.default_rng(np.random.SeedSequence(whole_number("seed", seed), spawn_key=key))
