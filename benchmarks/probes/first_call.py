"""Time importing strida, its first call, and calls on further image sizes."""

import importlib
import json
import sys
import time

import numpy as np

FIRST_SIZE = (224, 224)
SIDES = (8, 512)


def further_sizes(count: int) -> list[tuple[int, int]]:
    """Distinct sizes, the same on every run."""
    generator = np.random.default_rng(0)
    sizes = [FIRST_SIZE]
    while len(sizes) <= count:
        size = tuple(generator.integers(*SIDES, 2).tolist())
        if size not in sizes:
            sizes.append(size)
    return sizes[1:]


def main(dtype: str, layout: str, count: str) -> None:
    start = time.perf_counter()
    sd = importlib.import_module("strida")
    importing = time.perf_counter() - start

    def time_call(size: tuple[int, int]) -> float:
        image = np.ones((1, 3, *size) if layout == "NCHW" else (*size, 3), dtype)
        start = time.perf_counter()
        sd.max_pool(image, 3, stride=2, padding=1, layout=layout)
        return time.perf_counter() - start

    first = time_call(FIRST_SIZE)
    further = sum(map(time_call, further_sizes(int(count))))
    print(json.dumps({"import": importing, "first": first, "further": further}))


if __name__ == "__main__":
    main(*sys.argv[1:])
