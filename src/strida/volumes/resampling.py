"""What pooling does to a description, and what an input must become before it is pooled."""

import functools
import math

import numpy as np

from strida.chunked.jobs import Job
from strida.core import dtypes
from strida.core.dtypes import Array, Number
from strida.core.spec import Shape, Spec
from strida.core.window import Geometry
from strida.functions.pooling.downsampling import Downsampling
from strida.volumes import colours, jobs
from strida.volumes.description import Colour, Description, Fact, Model, Scaling, Step
from strida.volumes.formats import attributes, nifti
from strida.volumes.formats.outputs import PREMULTIPLIED, Format
from strida.volumes.stores import Store
from strida.volumes.views import Converted

BLENDING = ("avg", "sum", "lp")  # The reducers whose result need not be one of the elements.
# Marks an integer sum's empty windows. Programs that read it as a double still match it exactly.
LARGE_MARK = 2**53


def with_nodata(store: Store, nodata: Number | None) -> None:
    """In place of the file's own."""
    held = None if nodata is None else dtypes.held_as(nodata, store.spec.dtype, "nodata")
    private = dict(store.description.private)
    if "zarr" in private and store.description.nodata is not None:  # It would mark the old one.
        private["zarr"] = {k: v for k, v in private["zarr"].items() if k != "fill_value"}
    store.description = store.description.but(nodata=held, private=private)


def prepared(store: Store, reducer: str, output: Format) -> Store:
    """With values that the reducer makes sense of, in a colour model that the output can hold."""
    if reducer in BLENDING or (store.is_picture and reducer != "mode"):
        store = colours.looked_up(store)
    if Model.CMYK not in output.colours:
        store = colours.without_inks(store)
    if PREMULTIPLIED not in output.colours:
        store = colours.straightened(store)
    description = store.description
    # NIfTI's readers always apply its scaling, so the stored values mean nothing to its users.
    is_scaled = "nifti" in description.private and Fact.SCALING in description.facts
    if is_scaled and not (
        output.suffix in nifti.SUFFIXES and _scaling_survives(description, reducer)
    ):
        scale = functools.partial(_scaled, description.scalings[0], description.nodata)
        store = Converted([store], scale, description.but(scalings=()))
    return store


def _scaled(scaling: Scaling, nodata: Number | None, stored: Array) -> Array:
    values = stored * np.float64(scaling.factor) + scaling.offset
    values = values if nodata is None else np.where(stored == nodata, nodata, values)
    return values.astype(np.promote_types(stored.dtype, np.float32))


def _scaling_survives(description: Description, reducer: str) -> bool:
    """Whether the result of the stored values, when scaled, is that of the scaled values."""
    factors, offsets = zip(*description.scalings or [Scaling()], strict=True)
    needs_order, needs_zero = reducer in ("max", "min", "median", "lp"), reducer in ("sum", "lp")
    return not (needs_order and min(factors) < 0) and not (needs_zero and any(offsets))


def steps_of(job: Job) -> list[Step]:
    return [Step.of(windows) for windows in job.windows]


def on_grid(description: Description, steps: list[Step]) -> Description:
    """The same values on the grid of a result."""
    axes = tuple(axis.resampled(step) for axis, step in zip(description.axes, steps, strict=True))
    placement = description.placement
    if placement is not None:
        placement = placement.resampled(dict(zip(description.roles, steps, strict=True)))
    own = attributes.resampled(description, steps)
    result = description.but(axes=axes, placement=placement, attributes=own)
    if own.keys() < description.attributes.keys():
        result = result.but(dropped=result.dropped | {Fact.GRID_ATTRIBUTES})
    if description.channel_axis is not None and steps[description.channel_axis] != Step():
        # They are plain bands now. With no colour at all, a writer would guess at an alpha.
        return result.without_channels().but(colour=result.colour and Colour(Model.GREY))
    return result


def of_result(description: Description, job: Job, reducer: str) -> Description:
    result = on_grid(description, steps_of(job))
    if not _scaling_survives(description, reducer):
        result = result.without(Fact.SCALING, scalings=())
    if reducer in ("sum", "lp") and result.colour is not None:
        result = result.without(Fact.PALETTE, colour=result.colour._replace(palette=None))
    return result.but(
        holds_labels=reducer == "mode" or (result.holds_labels and reducer not in BLENDING)
    )


def only_geometry(description: Description) -> Description:
    """For indices and gradients, whose values are of another kind than the input's."""
    private = {
        k: v for k, v in description.private.items() if k in ("zarr", "order", "compression")
    }
    if "zarr" in private:
        private["zarr"] = {k: v for k, v in private["zarr"].items() if k != "fill_value"}
    return Description(
        description.axes,
        description.colour and Colour(Model.GREY),
        stages=description.stages,
        placement=description.placement,
        private=private,
    )


def mark_for_sums(nodata: Number | None, spec: Spec, reducer: str) -> Number | None:
    """A missing value that no sum or norm of valid elements reaches. None if `nodata` is one."""
    if reducer not in ("sum", "lp") or nodata is None or nodata != nodata:
        return None
    if (reducer == "lp" and nodata < 0) or (
        nodata == 0 and (spec.dtype.kind == "u" or reducer == "lp")
    ):
        return None
    if reducer == "lp" or dtypes.is_float(spec.dtype):
        return math.nan
    return LARGE_MARK if spec.dtype.kind == "u" else -LARGE_MARK


def usual_reducer(store: Store) -> str:
    """A mean of labels would make up new ones."""
    described = store.description
    is_nominal = described.holds_labels or described.model is Model.PALETTE
    return "mode" if is_nominal or store.dtype == dtypes.BOOL else "avg"


def downsampling_job(
    spec: Spec, description: Description, reducer: str, factors: Shape, shape: Shape | None = None
) -> Job:
    """A `shape` may leave out some of the incomplete last blocks."""

    def job(nodata: Number | None, x: Spec) -> Job:
        whole = Downsampling(reducer, nodata, keeps_partial=True).job(x, factors)
        if shape is None:
            return whole
        cut = zip(whole.geometry.windows, shape, strict=True)
        windows = tuple(each._replace(outputs=size) for each, size in cut)
        return type(whole)(whole.reduce, Geometry(x.shape, whole.geometry.axes, windows), x)

    plain = job(description.nodata, spec)
    if reducer != "avg" or not jobs.has_plain_alpha(description):
        return plain
    return jobs.weighted_by_alpha(plain, job(None, Spec(spec.shape, dtypes.FLOAT64)), description)
