"""A shuffle that stays the same in every release of numpy."""

import numpy as np

from trainkit.records import Integers
from trainkit.seeds import derive_seed


def permutation(count: int, *seed: int | str) -> Integers:
    # numpy promises a fixed stream for its bit generators, but not for the methods built on them.
    return np.argsort(np.random.PCG64(derive_seed(*seed)).random_raw(count), kind="stable")
