"""`strida.ndimage`, beside OpenCV and SciPy."""

import functools

import numpy as np

import strida as sd
from benchmarks import images, peers
from benchmarks.checks import check_close
from benchmarks.options import Options
from benchmarks.report import Report, with_threads
from benchmarks.volumes import NOTE, figures, rounding, volume
from strida import ndimage

MILLION = {"2-D": (1, 1000, 1000), "3-D": (100, 100, 100)}


def beside_opencv(kind: str, dtype: str, layout: str, size: int) -> dict[str, float]:
    import cv2

    x, axes = images.photo(dtype, layout), (0, 1)
    if kind == "disc":
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
        ours = functools.partial(ndimage.maximum_filter, x, footprint=disc, axes=axes)
        theirs = functools.partial(cv2.dilate, x, disc, borderType=cv2.BORDER_REFLECT)
    elif kind == "gaussian":
        ours = functools.partial(ndimage.gaussian_filter, x, size, mode="mirror", axes=axes)
        theirs = functools.partial(cv2.GaussianBlur, x, (8 * size + 1,) * 2, size)
    else:
        ours = functools.partial(ndimage.median_filter, x, size, mode="nearest", axes=axes)
        theirs = functools.partial(cv2.medianBlur, x, size)
    check_close(kind, ours(), theirs(), rounding(x) if kind == "gaussian" else 0)
    return figures(ours, theirs)


def arguments_of(name: str, rank: int) -> tuple[object, ...]:
    """Small windows, on which SciPy is at its best."""
    if name.startswith("binary"):
        return ()
    if name.startswith(("correlate", "convolve")):
        return (np.random.default_rng(0).random((3,) * (1 if name.endswith("1d") else rank)) / 27,)
    return {"rank_filter": (2, 3), "percentile_filter": (25, 3)}.get(
        name, (1,) if "gauss" in name else (3,)
    )


def beside_scipy(name: str, dtype: str, shape: str, size: int | None = None) -> dict[str, float]:
    import scipy.ndimage

    x = volume(dtype, MILLION[shape]).squeeze()
    x = x > np.median(x) if name.startswith("binary") else x
    arguments = arguments_of(name, x.ndim) if size is None else (size,)
    ours, theirs = (
        functools.partial(getattr(each, name), x, *arguments) for each in (ndimage, scipy.ndimage)
    )
    check_close(name, np.float64(ours()), np.float64(theirs()), rounding(x) * x.ndim)
    return figures(ours, theirs)


FUNCTIONS = [
    name
    for module in (ndimage.order, ndimage.linear, ndimage.grey, ndimage.binary)
    for name in module.__all__
    if not name.startswith("generate")
]
TABLES = {
    "Filters on a 4K photo, beside OpenCV": (
        beside_opencv,
        [
            (kind, dtype, layout, size)
            for kind, dtype, sizes in (
                ("disc", "uint8", (5, 9, 21, 51)),
                ("gaussian", "float32", (1, 3, 10)),
                ("median", "uint8", (3, 5, 7, 11, 21, 51)),
            )
            for layout in ("HW", "HWC")
            for size in sizes
        ],
    ),
    "Wide medians of a million elements, beside SciPy": (
        beside_scipy,
        [
            ("median_filter", dtype, shape, size)
            for dtype in ("uint16", "float32")
            for shape, size in (("3-D", 5), ("3-D", 7), ("2-D", 11), ("2-D", 21))
        ],
    ),
    "Every function on a million elements, beside SciPy": (
        beside_scipy,
        [
            (name, dtype, shape)
            for name in FUNCTIONS
            for dtype, shape in (("uint8", "2-D"), ("float32", "2-D"), ("uint16", "3-D"))
        ],
    ),
}


def run(options: Options, report: Report) -> None:
    for threads in options.threads:
        sd.set_num_threads(threads)
        peers.load("opencv").set_num_threads(threads)
        for title, (measure, cases) in TABLES.items():
            table = report.table(with_threads(title, threads), NOTE)
            for case in cases:
                if options.selects(f"{title} {(name := ' '.join(map(str, case)))}"):
                    table.add(name, measure(*case))
