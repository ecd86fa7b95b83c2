"""Costs that do not depend on the data: call overhead, compilation, and sharing a core."""

import statistics
from contextlib import nullcontext
from tempfile import TemporaryDirectory

import strida as sd
from benchmarks import peers, probes
from benchmarks.cases import Case, Layer
from benchmarks.checks import check_output, checked_note
from benchmarks.options import Options
from benchmarks.report import Report, with_threads
from benchmarks.timing import best_times

TINY_SHAPE = (4, 8, 8)
COLD_STARTS = 3
FURTHER_SIZES = 200

WARM_NOTE = (
    "A 2x2 window on float32 1x4x8x8. PyTorch is given its own tensor, and strida a NumPy array "
    "or its own. \"vs PyTorch\" is PyTorch's time over strida's, so higher is better."
)
FIRST_NOTE = (
    f"Max 3x3 at stride 2 in a new process that has imported NumPy; medians of {COLD_STARTS} "
    f"processes. The cold one starts with an empty cache and goes on to pool {FURTHER_SIZES} "
    "images of other sizes; the warm one finds the cache that it left."
)
BUSY_NOTE = (
    "The total time of many calls on two cores, while another process keeps one of them busy. "
    "Below 1, the second thread still helps."
)


def run(options: Options, report: Report) -> None:
    for threads in options.threads:
        report_warm_calls(options, threads, report)
        report_first_calls(options, threads, report)
    report_busy_core(options, report)


def report_warm_calls(options: Options, threads: int, report: Report) -> None:
    sd.set_num_threads(threads)
    with_torch = "torch" in options.peers
    note = f"{WARM_NOTE} {checked_note('PyTorch' if with_torch else None)}"
    table = report.table(with_threads("Warm call", threads), note, {"vs PyTorch": min})
    for op in ("max", "avg"):
        for kind in ("ndarray", "Tensor"):
            if options.selects(name := f"tiny {op} {kind}"):
                with peers.load("torch").inference_mode() if with_torch else nullcontext():
                    table.add(name, measure_warm_call(op, kind, with_torch, threads))
    table.print_summary()


def measure_warm_call(op: str, kind: str, with_torch: bool, threads: int) -> dict[str, float]:
    case = Case(Layer("tiny", op, TINY_SHAPE, 2, 2), 1, "channels-first")
    x = case.make_input()
    pool, ours = getattr(sd, f"{op}_pool"), sd.asarray(x) if kind == "Tensor" else x
    contenders = {"strida": lambda: pool(ours, 2)}
    if with_torch:
        contenders["PyTorch"] = peers.load("torch").bare_call(op, x, 2, threads)
        check_output("strida", case, contenders["strida"](), contenders["PyTorch"]())
    seconds = best_times(contenders)
    figures = {f"{who} us": value * 1e6 for who, value in seconds.items()}
    return figures | ({"vs PyTorch": seconds["PyTorch"] / seconds["strida"]} if with_torch else {})


def report_first_calls(options: Options, threads: int, report: Report) -> None:
    table = report.table(with_threads("First call", threads), FIRST_NOTE)
    for dtype, layout in (("float32", "NCHW"), ("uint8", "HWC")):
        if options.selects(name := f"first call {dtype} {layout}"):
            runs = [measure_first_call(dtype, layout, threads) for _ in range(COLD_STARTS)]
            table.add(name, {key: statistics.median(one[key] for one in runs) for key in runs[0]})


def measure_first_call(dtype: str, layout: str, threads: int) -> dict[str, float]:
    with TemporaryDirectory() as cache:
        settings = {"STRIDA_CACHE_DIR": cache, "STRIDA_NUM_THREADS": str(threads)}
        cold = probes.run("first_call", [dtype, layout, FURTHER_SIZES], settings)
        warm = probes.run("first_call", [dtype, layout, 0], settings)
    return {
        "cold import ms": cold["import"] * 1e3,
        "cold call ms": cold["first"] * 1e3,
        "warm import ms": warm["import"] * 1e3,
        "warm call ms": warm["first"] * 1e3,
        "further sizes ms": cold["further"] * 1e3,
        "x cold call": cold["further"] / cold["first"],
    }


def report_busy_core(options: Options, report: Report) -> None:
    table = report.table("With a busy core", BUSY_NOTE)
    for size, batch in (("small", 1), ("large", 32)):
        if not options.selects(name := f"busy core {size}: ResNet stem n{batch}"):
            continue
        if len(probes.usable_cores()) < 2:
            print(f"\nSkipped {name}: it needs two cores that a process can be pinned to.")
            continue
        table.add(name, probes.run("busy_core", [batch]))
