"""Random keys for indexing."""

import numpy as np


def random_slice(rng, size):
    ends = [None if rng.integers(2) else int(rng.integers(-size - 1, size + 2)) for _ in range(2)]
    return slice(*ends, [None, 1, 2, -1, -2, 3][rng.integers(6)])


def random_key(rng, shape, arrays):
    """A valid key. With `arrays` it may hold arrays of positions that broadcast, or one mask."""
    uses_mask = arrays and not rng.integers(4)
    entries = []
    for size in shape:
        kind = rng.integers(4)
        if kind == 0 and size:
            entries.append(int(rng.integers(-size, size)))
        elif kind == 1 and size and arrays and not uses_mask:
            entries.append(rng.integers(-size, size, [(2,), (3, 1), (1,)][rng.integers(3)]))
        else:
            entries.append(random_slice(rng, size))
    start, stop = sorted(rng.integers(len(shape) + 1, size=2))
    if uses_mask:
        entries[start:stop] = [np.asarray(rng.random(shape[start:stop]) < 0.6)]
    elif rng.integers(2):
        entries[start:stop] = [...]
    elif rng.integers(2):
        del entries[stop:]
    if not rng.integers(4):
        entries.insert(rng.integers(len(entries) + 1), None)
    return tuple(entries)
