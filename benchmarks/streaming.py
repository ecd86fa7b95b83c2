"""The floor for any pooling kernel: a loop that only reads the input and writes a result.

It is generated code like the rest, with the same threads, vectors and allocator.
"""

from typing import NamedTuple

import numpy as np

import strida as sd
from benchmarks.timing import Call
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import UINT32
from strida.kernel.lang.values import constant
from strida.runtime.program import Program

LINE = 16  # elements in a cache line
LINES_PER_CHUNK = 1024


class Config(NamedTuple):
    """Each step reads some lines and writes some, so that both streams are always moving."""

    reads: int
    writes: int


def generate(_target, config, arguments, chunk):
    def share(name):
        total, chunks = arguments.size(name), arguments.size("chunks")
        return total * chunk // chunks, total * (chunk + 1) // chunks

    source, result = arguments.buffer(0, UINT32), arguments.buffer(1, UINT32)
    first_read, stop_read = share("source lines")
    first_write, stop_write = share("result lines")
    steps = arguments.size("steps") // arguments.size("chunks")
    mix = Variable(constant(0, UINT32.vector(LINE)))

    def read(line):
        mix.set(mix.get() ^ (source + line * LINE).load(LINE))

    def write(line):
        (result + line * LINE).store(mix.get())

    with loop(0, steps) as step:
        for line in range(config.reads):
            read(first_read + step * config.reads + line)
        for line in range(config.writes):
            write(first_write + step * config.writes + line)
    with loop(first_read + steps * config.reads, stop_read) as line:
        read(line)
    with loop(first_write + steps * config.writes, stop_write) as line:
        write(line)
    write(first_write)  # so that no read is dead code


def launch(reads: int, writes: int) -> Launch:
    """For these numbers of cache lines."""
    steps = min(reads, writes)
    chunks = min(max((reads + writes) // LINES_PER_CHUNK, 1), steps)
    sizes = {"steps": steps, "chunks": chunks, "source lines": reads, "result lines": writes}
    return Launch(generate, Config(reads // steps, writes // steps), sizes, chunks)


def streamer(source: np.ndarray, result_bytes: int) -> Call:
    """`source` must be contiguous. Bytes short of a whole cache line are left out."""
    reads, writes = source.nbytes // (4 * LINE), max(result_bytes // (4 * LINE), 1)
    cpu = sd.device("cpu")
    result = Strided.dense(Spec((writes * LINE,), np.dtype("uint32")), (0,))
    program = cpu.load(Program.of_launches([launch(reads, writes)], [Strided.of(source), result]))
    allocate = cpu.allocator(result)
    return lambda: program((source, allocate()))
