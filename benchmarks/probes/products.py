"""Time square matrix products in strida and in NumPy's OpenBLAS."""

import json
import sys

import numpy as np

import strida as sd
from benchmarks.checks import check_close
from benchmarks.timing import best_times

SIDES = (256, 384, 512, 1000, 1024, 2048)


def race(side: int) -> dict[str, float]:
    a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
    product, out = sd.jit(sd.matmul), a @ b
    check_close(f"matmul {side}", product(a, b), out, 1e-5 * side)
    return best_times({"strida": lambda: product(a, b), "OpenBLAS": lambda: np.matmul(a, b, out)})


if __name__ == "__main__":
    sd.set_num_threads(int(sys.argv[1]))
    print(json.dumps({side: race(side) for side in SIDES}))
