"""Time calls to one session, each with a shape that it has not seen."""

import importlib
import itertools
import json
import random
import sys
import time

from benchmarks import models
from benchmarks.probes import memory_bytes

CALLS = 200
KINDS = {
    "MiniLM": (models.minilm, models.sentences, range(1, 33), range(5, 257)),
    "OCR detector": (lambda: models.rapidocr("det"), models.pages, *[range(32, 737, 32)] * 2),
}


def main(engine: str, kind: str, threads: str, part: str) -> None:
    ort, (build, make_inputs, *extents) = importlib.import_module(engine), KINDS[kind]
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session, seconds, peaks = ort.InferenceSession(build(), options), 0.0, []
    shapes = random.Random(0).sample(list(itertools.product(*extents)), 2 * CALLS)
    for shape in shapes[:CALLS] if part == "timed" else shapes[CALLS:]:
        feeds = {x.name: a for x, a in zip(session.get_inputs(), make_inputs(*shape), strict=True)}
        start = time.perf_counter()
        session.run(None, feeds)
        seconds += time.perf_counter() - start
        peaks.append(memory_bytes("VmRSS"))
    print(json.dumps({"seconds": seconds, "halfway": peaks[CALLS // 2], "end": peaks[-1]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
