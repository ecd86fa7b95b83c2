"""Measure the peak resident memory of one call, beyond its inputs and its result."""

import json
import sys

import numpy as np

from benchmarks import calls
from benchmarks.cases import LAYERS, Case
from benchmarks.probes import memory_bytes
from benchmarks.timing import Call

WARM_UP_BATCH = 2


def prepare(case: Case, direction: str) -> Call:
    return calls.one_pass(direction, case.layer, case.make_input(), case.make_output_gradient())


def main(layer_index: str, batch: str, order: str, direction: str) -> None:
    layer = LAYERS[int(layer_index)]
    # Loading the compiler and starting the workers is not scratch memory.
    prepare(Case(layer, WARM_UP_BATCH, order), direction)()
    # The inputs dwarf all that came before, so from here on the peak is the call's own.
    call = prepare(Case(layer, int(batch), order), direction)
    before = memory_bytes("VmRSS")
    result = np.asarray(call())
    print(json.dumps({"bytes": memory_bytes("VmHWM") - before - result.nbytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
