"""`strida pool`: pool a file, or take the gradient of that."""

import inspect
import os
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import strida as sd
from strida.cli import files, pictures, values
from strida.core.spec import Shape

DEFAULT_LAYOUTS = {3: "NCL", 4: "NCHW", 5: "NCDHW"}
FLAGS = {"return_indices": "--indices"}


class Op(StrEnum):
    MAX = "max"
    MIN = "min"
    AVG = "avg"
    SUM = "sum"
    LP = "lp"
    ADAPTIVE_MAX = "adaptive-max"
    ADAPTIVE_AVG = "adaptive-avg"


def _option(text: str, metavar: str, parser: Callable[[str], Any] = values.sizes) -> Any:
    return typer.Option(help=text, metavar=metavar, parser=parser)


def pool(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A .npy file or a picture.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .npy file or a picture.")],
    op: Annotated[Op, typer.Option(help="What to take of each window.")] = Op.MAX,
    window: Annotated[Any, _option("Cells in a window: 3, or 3,2 for each axis.", "N")] = None,
    stride: Annotated[Any, _option("The step between windows. Default: the window.", "N")] = None,
    padding: Annotated[
        Any, _option("1; 1,0; before:after as in 0:1,0:1; same; same_lower.", "N", values.padding)
    ] = None,
    dilation: Annotated[Any, _option("The step between a window's cells.", "N")] = None,
    ceil_mode: Annotated[
        bool, typer.Option("--ceil-mode", help="Keep a last window that overhangs the end.")
    ] = False,
    output_size: Annotated[Any, _option("Adaptive: the number of bins on each axis.", "N")] = None,
    layout: Annotated[
        str | None, typer.Option(help="The axes of a .npy file, such as HWC. Default: N, C first.")
    ] = None,
    nodata: Annotated[
        Any, _option("Leave out cells of this value, or nan.", "V", values.number)
    ] = None,
    ties: Annotated[
        str | None, typer.Option(help="Which equal cells get the gradient: first, all or split.")
    ] = None,
    count_include_pad: Annotated[
        bool, typer.Option("--count-include-pad", help="avg: count padding in the divisor.")
    ] = False,
    p: Annotated[float | None, typer.Option("--p", help="lp: the exponent. Default: 2.")] = None,
    indices: Annotated[
        Path | None, typer.Option(help="Also write where each result came from, as .npy.")
    ] = None,
    grad: Annotated[
        Path | None, typer.Option(metavar="DY", help="Write the gradient of IN, given this one.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda:N or opencl:N.")] = "cpu",
) -> None:
    """Pool an array or a picture, or take the gradient of that."""
    if indices is not None and grad is not None:
        raise sd.ArgumentError("--indices does not apply with --grad")
    function = getattr(sd, f"{op.name.lower()}_pool{'' if grad is None else '_grad'}")
    options = _given(
        window=window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        output_size=output_size,
        nodata=nodata,
        ties=ties,
        count_include_pad=count_include_pad,
        p=p,
        return_indices=indices is not None,
    )
    _check_options(op, function, options)
    outputs = [output] if indices is None else [output, indices]
    files.check_outputs(outputs)
    chosen = sd.device(device)
    inputs = [files.read(path) for path in (source, grad) if path is not None]
    choose_layout = _array_layout if files.is_array_file(source) else _picture_layout
    layout = choose_layout(inputs[0].shape, layout)
    operands = inputs if chosen.is_host else [sd.asarray(x, device=chosen) for x in inputs]
    returned = function(*operands, layout=layout, **options)
    results = [np.asarray(r) for r in (returned if isinstance(returned, tuple) else [returned])]
    files.write_all(dict(zip(outputs, results, strict=True)), layout)
    for path, result in zip(outputs, results, strict=True):
        # As bytes, since a file's name need not be valid in the terminal's encoding.
        typer.echo(os.fsencode(f"{path}: {result.shape} {result.dtype} {layout}"))


def _given(**options: Any) -> dict[str, Any]:
    return {name: v for name, v in options.items() if v is not None and v is not False}


def _check_options(op: Op, function: Callable[..., Any], options: dict[str, Any]) -> None:
    """The function's signature says which options it takes, so the two cannot drift apart."""
    accepted = inspect.signature(function).parameters
    needed = "window" if "window" in accepted else "output_size"
    if needed not in options:
        raise sd.ArgumentError(f"--op {op} needs {_flag(needed)}")
    for name in options:
        if name not in accepted:
            raise sd.ArgumentError(f"{_flag(name)} does not apply to --op {op}")


def _flag(name: str) -> str:
    return FLAGS.get(name, "--" + name.replace("_", "-"))


def _picture_layout(shape: Shape, given: str | None) -> str:
    """Either name suits any picture, so that one command serves grey and colour files alike."""
    if given is not None and given not in pictures.LAYOUTS:
        raise sd.ShapeError(f"a picture's layout is HW or HWC, not {given!r}")
    return "HW" if len(shape) == 2 else "HWC"


def _array_layout(shape: Shape, given: str | None) -> str | None:
    if given is not None:
        return given
    default = DEFAULT_LAYOUTS.get(len(shape))
    # By default the last axis is pooled, which would blend the colours of a saved photo.
    if default and shape[-1] in (3, 4) and min(shape[-3:-1]) > 4:
        channels_last = {3: "HWC", 4: "NHWC", 5: "NDHWC"}[len(shape)]
        raise sd.ShapeError(
            f"the last axis of shape {shape} could be colours; "
            f"give --layout {channels_last} if so, or --layout {default} to pool it"
        )
    return default
