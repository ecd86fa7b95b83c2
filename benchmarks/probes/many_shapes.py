"""The resident memory of one session while several threads send it ever new shapes."""

import itertools
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import models
from benchmarks.probes import memory_bytes

SHAPES, CALLERS = 5000, 8
SIDES = range(32, 103)  # Small pictures, so that the arithmetic takes under a minute.


def main(engine: str, threads: str) -> None:
    session = models.session(engine, models.resnet(18), int(threads))
    shapes = random.Random(0).sample(list(itertools.product(SIDES, SIDES)), SHAPES)

    def call(shape: tuple[int, int]) -> None:
        session.run(None, {"x": models.pictures(1, 3, *shape)[0]})

    figures, start = {}, time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as callers:
        for when, half in (("halfway", shapes[::2]), ("at the end", shapes[1::2])):
            list(callers.map(call, half))
            figures[f"MiB {when}"] = memory_bytes("VmRSS") / 2**20
    print(json.dumps(figures | {"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
