"""Eager array functions: large arrays beside NumPy, and tiny ones beside PyTorch."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import strida as sd
from benchmarks import peers
from benchmarks.checks import Mismatch
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds
from benchmarks.timing import Call, best_times

LARGE_SIDES = (1024, 4096)
TINY_SIDE = 4
# Cubic work on the largest side would take most of the run.
LARGEST_PRODUCT_SIDE = 1024

# name: the expression, and PyTorch's where that differs. x and y are square float32 matrices, v is
# a row of one, and i holds row numbers.
EXPRESSIONS: dict[str, tuple[str, ...]] = {
    "add": ("x + y",),
    "add a number": ("x + 1.5",),
    "subtract from a number": ("1.5 - x",),
    "broadcast multiply": ("x * v",),
    "add transposed": ("x.T + y",),
    "add in place": ("y.__iadd__(v)",),
    "compare": ("x > y",),
    "exp": ("xp.exp(x)",),
    "where": ("xp.where(x > y, x, y)",),
    "clip": ("xp.clip(x, 0.2, 0.8)",),
    "astype": ("xp.astype(x, xp.float64)", "x.to(xp.float64)"),
    "sum": ("xp.sum(x)",),
    "sum an axis": ("xp.sum(x, axis=0)", "xp.sum(x, dim=0)"),
    "mean an axis": ("xp.mean(x, axis=1)", "xp.mean(x, dim=1)"),
    "std": ("xp.std(x)", "xp.std(x, correction=0)"),
    "max": ("xp.max(x)",),
    "argmax an axis": ("xp.argmax(x, axis=1)", "xp.argmax(x, dim=1)"),
    "cumulative sum": ("xp.cumulative_sum(x, axis=1)", "xp.cumsum(x, 1)"),
    "sort": ("xp.sort(x)", "xp.sort(x).values"),
    "norm": ("xp.linalg.vector_norm(x)",),
    "matmul": ("x @ y",),
    "concat": ("xp.concat([x, y])",),
    "stack": ("xp.stack([x, y])",),
    "copy": ("x.copy()", "x.clone()"),
    "mask": ("x[x > y]",),
    "take rows": ("x[i]",),
    "assign a part": ("y.__setitem__(slice(1, None), v) or y",),
    "ones": ("xp.ones(x.shape, dtype=xp.float32)",),
}
# Their cost does not depend on the size.
VIEWS: dict[str, tuple[str, ...]] = {
    "slice": ("x[1:, ::2]",),
    "element": ("x[1, 2]",),
    "reshape": ("xp.reshape(x, (2, -1))",),
    "transpose": ("x.T",),
    "expand_dims": ("xp.expand_dims(x, axis=0)", "xp.unsqueeze(x, 0)"),
    "broadcast_to": ("xp.broadcast_to(v, (4, 4))",),
}

LARGE_NOTE = (
    "Float32 square matrices. \"x NumPy\" is strida's time over NumPy's, so lower is better. "
    "Results are checked against NumPy's."
)
TINY_NOTE = (
    f'Float32 {TINY_SIDE}x{TINY_SIDE}, with PyTorch on one thread. "x PyTorch" is strida\'s time '
    "over PyTorch's, so lower is better. Results are checked against PyTorch's."
)


def run(options: Options, report: Report) -> None:
    report_large(options, report)
    if "torch" in options.peers:
        report_tiny(options, report)


def report_large(options: Options, report: Report) -> None:
    table = report.table("Large arrays", LARGE_NOTE, {"x NumPy": max})
    for side in LARGE_SIDES:
        for name, (computation, *_) in EXPRESSIONS.items():
            is_too_long = name == "matmul" and side > LARGEST_PRODUCT_SIDE
            if options.selects(title := f"{name} {side}x{side}") and not is_too_long:
                seconds = race(title, side, computation, "NumPy", np, np.asarray, computation)
                ratio = seconds["strida"] / seconds["NumPy"]
                table.add(title, milliseconds(seconds) | {"x NumPy": ratio})
    table.print_summary()


def report_tiny(options: Options, report: Report) -> None:
    peers.load("torch")
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    table = report.table("Tiny arrays", TINY_NOTE, {"x PyTorch": max})
    for name, (ours, *theirs) in (EXPRESSIONS | VIEWS).items():
        if options.selects(title := f"tiny {name}"):
            computation = theirs[0] if theirs else ours
            seconds = race(title, TINY_SIDE, ours, "PyTorch", torch, torch.from_numpy, computation)
            figures = {f"{who} us": value * 1e6 for who, value in seconds.items()}
            table.add(title, figures | {"x PyTorch": seconds["strida"] / seconds["PyTorch"]})
    table.print_summary()


def race(
    title: str, side: int, ours: str, peer: str, library: Any, convert: Any, theirs: str
) -> dict[str, float]:
    def contenders(ours_data: dict[str, Any], theirs_data: dict[str, Any]) -> dict[str, Call]:
        return {
            "strida": bound(ours, sd, sd.asarray, ours_data),
            peer: bound(theirs, library, convert, theirs_data),
        }

    result, expected = (np.asarray(call()) for call in contenders(data(side), data(side)).values())
    if result.shape != expected.shape or not np.allclose(result, expected, rtol=1e-4):
        raise Mismatch(f"{title}: strida's result differs from {peer}'s")
    # The same memory for both, since where an array lies can change its speed by a tenth.
    shared = data(side)
    return best_times(contenders(shared, shared))


def data(side: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x, y = rng.random((2, side, side), np.float32)
    return {"x": x, "y": y, "v": x[0].copy(), "i": rng.permutation(side)}


def bound(computation: str, library: Any, convert: Callable[..., Any], arrays: Any) -> Call:
    names = {"xp": library} | {name: convert(array) for name, array in arrays.items()}
    return eval(f"lambda: {computation}", names)
