"""Matrix products beside OpenBLAS."""

from benchmarks import probes
from benchmarks.options import Options
from benchmarks.report import Report, with_threads

NOTE = "GFLOP/s in float32, with both operands variable. OpenBLAS writes into a ready result."


def run(options: Options, report: Report) -> None:
    for threads in options.threads if options.selects("matmul") else ():
        # Left to itself, OpenBLAS picks its best kernel.
        settings = {
            "OPENBLAS_NUM_THREADS": str(threads),
            "OPENBLAS_CORETYPE": None,
            "OPENBLAS_L2_SIZE": None,
        }
        table = report.table(with_threads("Matrix products", threads), NOTE, {"speed-up": min})
        for side, seconds in probes.run("products", [threads], settings).items():
            rates = {name: 2 * int(side) ** 3 / each / 1e9 for name, each in seconds.items()}
            table.add(f"matmul {side}", rates | {"speed-up": rates["strida"] / rates["OpenBLAS"]})
        table.print_summary()
