"""Load SmolLM2 and generate tokens, in a process that imports one engine and little else."""

import importlib
import json
import sys

from benchmarks.generation import continuation
from benchmarks.probes import memory_bytes


def main(engine: str, path: str, threads: str, count: str, *prompt: str) -> None:
    ort = importlib.import_module(engine)
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(threads)
    tokens = continuation(ort.InferenceSession(path, options), [*map(int, prompt)], int(count))
    print(json.dumps({"tokens": tokens, "peak": memory_bytes("VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
