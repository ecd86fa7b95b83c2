"""`strida pool`: pool a file, or take the gradient of that."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import strida as sd
from strida.chunked.jobs import Job, Run
from strida.cli import layouts, results, sources, values
from strida.cli.progress import show_tasks
from strida.core import dtypes
from strida.core.device import Device
from strida.core.dtypes import Array
from strida.core.errors import blame
from strida.core.spec import Spec
from strida.functions.pooling.options import attributes_of
from strida.ops.pooling.attributes import Pooling
from strida.tensor.blocks import run_block
from strida.tensor.dispatch import emit
from strida.volumes import drafts, jobs, resampling, shrinking
from strida.volumes.description import Description
from strida.volumes.drafts import Destination
from strida.volumes.formats import inputs
from strida.volumes.levels import OWN
from strida.volumes.stores import Store
from strida.volumes.streaming import Transfer, run_transfer, workers

EXAMPLES = """Examples:

strida pool photo.jpg --op avg --window 2 -o half.png

strida pool stack.tif --op median --window 3 --stride 1 --padding same --layout ZYX -o clean.ome.tif

strida pool x.npy --window 3 --stride 2 --grad dy.npy -o dx.npy"""
SMALLEST_STREAMED_BYTES = 16 * 2**20
FLAGS = {"return_indices": "--indices"}


class Op(StrEnum):
    MAX = "max"
    MIN = "min"
    AVG = "avg"
    SUM = "sum"
    LP = "lp"
    MEDIAN = "median"
    MODE = "mode"
    ADAPTIVE_MAX = "adaptive-max"
    ADAPTIVE_AVG = "adaptive-avg"


class _Request(NamedTuple):
    operator: str
    options: dict[str, object]  # The keywords of the operator's function.
    layout: str | None
    nodata: object
    device: Device
    scheduler: str | None


def _option(text: str, metavar: str, parser: Callable[[str], object] = values.sizes) -> object:
    """An option with its own parser. Typer takes no unions, so its parameter is an `object`."""
    return typer.Option(help=text, metavar=metavar, parser=parser)


def pool(
    source: values.Source,
    output: values.Output,
    op: Annotated[Op, typer.Option(help="What to take of each window.")] = Op.MAX,
    window: Annotated[
        object, _option("Elements in a window: 3, or 3,2 for each axis.", "N")
    ] = None,
    stride: Annotated[
        object, _option("The step between windows. Default: the window.", "N")
    ] = None,
    padding: Annotated[
        object,
        _option("1; 1,0; before:after as in 0:1,0:1; same; same_lower.", "N", values.padding),
    ] = None,
    dilation: Annotated[object, _option("The step between a window's elements.", "N")] = None,
    ceil_mode: Annotated[
        bool, typer.Option("--ceil-mode", help="Keep a last window that overhangs the end.")
    ] = False,
    output_size: Annotated[
        object, _option("Adaptive: the number of bins on each axis.", "N")
    ] = None,
    layout: values.Layout = None,
    nodata: values.Nodata = OWN,
    ties: Annotated[
        str | None, typer.Option(help="Which equal elements get the gradient: first, all or split.")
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
    scheduler: values.Scheduler = None,
) -> None:
    """Pool an array or a picture, or take the gradient of that."""
    if indices is not None and grad is not None:
        raise sd.ArgumentError("--indices does not apply with --grad")
    if op is Op.MODE and grad is not None:
        raise sd.ArgumentError("the mode has no gradient")
    operator = f"{op.name.lower()}_pool{'' if grad is None else '_grad'}"
    options = _given(
        window=window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        output_size=output_size,
        ties=ties,
        count_include_pad=count_include_pad,
        p=p,
        return_indices=indices is not None,
    )
    _check_options(op, getattr(sd, operator), options)
    destinations = [Destination.of(path) for path in (output, indices) if path]
    drafts.check(destinations, source)
    if not (chosen := sd.device(device)).is_host and scheduler is not None:
        raise sd.ArgumentError("--scheduler runs on the workers' CPUs, so it takes no --device")
    request = _Request(operator, options, layout, nodata, chosen, scheduler)
    with ExitStack() as files:
        paths, folder = filter(None, (source, grad)), destinations[0].folder
        stores = [files.enter_context(inputs.reading(path, folder)) for path in paths]
        _pool_files(request, stores, destinations, source)


def _pool_files(
    request: _Request, stores: Sequence[Store], destinations: Sequence[Destination], source: Path
) -> None:
    size = request.options.get("window") or request.options.get("output_size")
    image, letters = layouts.for_pooling(stores[0], request.layout, size)
    reducer = request.operator.removeprefix("adaptive_").partition("_")[0]
    image, _, before = sources.prepared(image, request.nodata, reducer, destinations[0])
    if letters is not None and len(letters) < len(image.shape):
        letters += "C"  # The colours of a palette.
    stores = [image, *(layouts.ordered_like(image, dy) for dy in stores[1:])]
    build = functools.partial(_job, request._replace(layout=letters), stores)
    job, described = build(run_block)
    assert letters is not None  # The job would have refused an array that has no default.
    pairs = zip(job.results, described, destinations, strict=True)
    wanted = [(y, shrinking.for_output(image, each, where)) for y, each, where in pairs]
    is_large = max(x.nbytes for x in (image.spec, *job.results)) >= SMALLEST_STREAMED_BYTES
    with drafts.drafting(destinations, wanted) as made:
        sinks, read = [draft.sink for draft in made], job.read_among(stores)
        if not job.results[0].size:
            tallies = [0] * len(sinks)
        elif request.scheduler is not None or (is_large and request.device.is_host):
            with workers(request.scheduler) as executor:
                transfer = Transfer.of(job, read, sinks)
                tallies = run_transfer(executor, transfer, "Pooling", show_tasks)
        else:
            tallies = _in_memory(build(functools.partial(_run_on, request.device))[0], read, sinks)
        for each in stores:
            each.close()
            each.check_unchanged()
        drafts.publish(destinations, made, tallies, source)
    for destination, draft in zip(destinations, made, strict=True):
        results.report(destination, draft, letters, before)


def _job(request: _Request, stores: Sequence[Store], run: Run) -> tuple[Job, list[Description]]:
    """The job, and a description of each of its results."""
    (operator, options, layout, *_), x, description = request, stores[0].spec, stores[0].description
    letters, looped = layouts.for_kernels(layout) if layout else (None, [])
    job = functools.partial(jobs.looped_pooling, run, looped)
    with blame(f"{operator} with --layout {layout}" if layout else operator):
        pooling = attributes_of(operator, layout=letters, **options)
        pooling = pooling._replace(nodata=description.nodata)
        main = job(operator, [each.spec for each in stores], pooling)
    if operator.endswith("_grad"):
        if pooling.reducer == "avg" and jobs.has_plain_alpha(description):
            raise sd.ArgumentError(
                "a mean that is weighted by alpha has no gradient here; "
                "save the pixels as .npy to pool alpha like any band"
            )
        return main, [resampling.only_geometry(description)]
    result = resampling.of_result(description, main, pooling.reducer)
    described = [result, resampling.only_geometry(result)][: len(main.results)]
    mark = resampling.mark_for_sums(description.nodata, x, pooling.reducer)
    if pooling.reducer == "avg" and jobs.has_plain_alpha(description):
        of_floats = job(operator, [Spec(x.shape, dtypes.FLOAT64)], pooling._replace(nodata=None))
        return jobs.weighted_by_alpha(main, of_floats, description), described
    if request.nodata == OWN and mark is not None and description.nodata is not None:
        maximum = job("max_pool", [x], Pooling("max", pooling.config, description.nodata))
        return jobs.Remarked(main, maximum, description.nodata, mark), [result.but(nodata=mark)]
    return main, described


def _run_on(device: Device, operator: str, blocks: Sequence[Array], pooling: Pooling) -> Any:
    returned = emit(operator, [sd.asarray(block, device=device) for block in blocks], pooling)
    return tuple(map(np.array, returned if isinstance(returned, tuple) else [returned]))


def _in_memory(job: Job, stores: Sequence[Store], sinks: Sequence[Store]) -> list[int]:
    """Returns a tally for each sink."""
    whole = sinks[0].whole
    blocks = [x.read(box) for x, box in zip(stores, job.boxes_read(whole), strict=True)]
    return [
        sink.write(whole, y) for sink, y in zip(sinks, job.compute(whole, *blocks), strict=True)
    ]


def _given(**options: object) -> dict[str, object]:
    return {name: v for name, v in options.items() if v is not None and v is not False}


def _check_options(op: Op, function: Callable[..., object], options: dict[str, object]) -> None:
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
