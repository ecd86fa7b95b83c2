"""Load a model and run it once. The caller times the whole process."""

import importlib
import json
import sys
import time

import numpy as np


def main(engine: str, path: str, request: str, threads: str) -> None:
    ort = importlib.import_module(engine)
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(threads)
    ort.InferenceSession(path, options).run(None, dict(np.load(request)))
    finished = time.time()

    from benchmarks.probes import memory_bytes

    print(json.dumps({"finished": finished, "peak": memory_bytes("VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
