"""Each step of a network against the processor's measured peak, to show what to tune next."""

import numpy as np

import strida as sd
from benchmarks import networks
from benchmarks.options import Options
from benchmarks.report import Report, with_threads
from benchmarks.timing import best_times
from strida.backends.cpu.codegen import target
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import FLOAT32
from strida.kernel.lang.values import multiply_add
from strida.runtime.program import Program

CHAINS, ITERATIONS = 12, 10**5  # Enough independent sums to hide the latency of each.
SMALLEST_SHARE = 0.01
NOTE = (
    "The FMA peak is {:.0f} GFLOP/s. Like steps are added up, and small ones left out. Winograd's "
    "rate counts as if it were direct, so it can pass the peak."
)


def _multiply_and_add(own_target, _form, arguments, chunk):
    lanes = own_target.vector_bits // 32
    memory = arguments.buffer(0, FLOAT32) + chunk * CHAINS * lanes
    sums, factor = (
        [Variable((memory + n * lanes).load(lanes)) for n in range(CHAINS)],
        memory.load(lanes),
    )
    with loop(0, ITERATIONS):
        for total in sums:
            total.set(multiply_add(factor, factor, total.get()))
    for n, total in enumerate(sums):
        (memory + n * lanes).store(total.get())


def peak_gflops(threads: int) -> float:
    lanes, chunks = target.current().vector_bits // 32, 4 * threads
    memory = np.zeros(chunks * CHAINS * lanes, np.float32)
    launch = Launch(_multiply_and_add, (), {}, chunks)
    program = sd.device("cpu").load(Program.of_launches([launch], [Strided.of(memory)]))
    return (
        2
        * memory.size
        * ITERATIONS
        / best_times({"peak": lambda: program((memory,))})["peak"]
        / 1e9
    )


def run(options: Options, report: Report) -> None:
    for threads in options.threads:
        sd.set_num_threads(threads)
        peak = peak_gflops(threads)
        for network in networks.chosen(options, networks.NETWORKS):
            model = sd.onnx.load(network.build())
            profile = model.profile(
                dict(zip([x.name for x in model.inputs], network.inputs(), strict=True))
            )
            kinds: dict[str, list] = {}
            for step in profile.steps:
                kinds.setdefault(f"{step.name[:16]} {step.shape[1:]}", []).append(step)
            table = report.table(
                with_threads(f"The layers of {network.name}", threads), NOTE.format(peak)
            )
            for name, steps in [*kinds.items(), ("all", profile.steps)]:
                ms = sum(step.ms for step in steps)
                rate = sum((step.gflop_per_s or 0) * step.ms for step in steps) / ms
                if ms > SMALLEST_SHARE * profile.total_ms:
                    table.add(
                        name,
                        {"steps": len(steps), "ms": ms, "GFLOP/s": rate, "of peak": rate / peak},
                    )
