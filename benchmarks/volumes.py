"""Shrinking volumes in memory and in chunks; and median filters."""

import functools

import numpy as np

import strida as sd
from benchmarks import images, peers
from benchmarks.checks import SUM_TOLERANCE, check_close
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.timing import Call, best_times

FACTORS, REGION = (2, 2, 2), 24
SMALL, LARGE = (128, 128, 128), (512, 512, 256)
NOTE = "The speed-up is the peer's time over strida's. Results are checked against the peer's."


@functools.lru_cache(1)
def volume(kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """Smooth shapes under noise, or labels in regions about REGION voxels across."""
    rng = np.random.default_rng(0)
    coarse = rng.random([size // REGION + 1 for size in shape], np.float32)
    smooth = np.asarray(sd.nn.resize(coarse, shape, mode="linear", layout="DHW"))
    if kind == "labels":  # The regions lie between contours, so their borders are curved.
        return np.uint32(smooth * 4) * np.uint32(1_000_003)
    noisy = smooth * 0.9 + rng.random(shape, np.float32) * 0.05
    return (noisy * {"uint8": 255, "uint16": 4095, "float32": 1}[kind]).astype(kind)


def rounding(x: np.ndarray) -> float:
    """The peers round integer means in other ways."""
    return SUM_TOLERANCE if x.dtype.kind == "f" else 1


def figures(ours: Call, theirs: Call) -> dict[str, float]:
    seconds = best_times({"strida": ours, "peer": theirs})
    return milliseconds(seconds) | {"speed-up": seconds["peer"] / seconds["strida"]}


def in_memory(kind: str, shape: tuple[int, ...], threads: int) -> dict[str, float]:
    import tinybrain

    x = volume(kind, shape[::-1]).T  # In the order that tinybrain wants.
    if kind != "labels":
        ours, theirs = (
            lambda: sd.downsample(x, FACTORS),
            lambda: tinybrain.downsample_with_averaging(x, FACTORS)[0],
        )
        check_close(kind, ours(), theirs(), rounding(x))
        return figures(ours, theirs)
    ours, theirs = (
        lambda: sd.downsample(x, FACTORS, "mode"),
        lambda: tinybrain.downsample_segmentation(x, FACTORS)[0],
    )

    def votes(y) -> np.ndarray:  # The two break ties differently.
        return np.asarray(
            sd.sum_pool(np.uint8(x == np.kron(y, np.ones(FACTORS, x.dtype))), 2, layout="DHW")
        )

    check_close(kind, votes(np.asarray(ours())), votes(theirs()), 0)
    return figures(ours, theirs)


def in_chunks(kind: str, shape: tuple[int, ...], threads: int) -> dict[str, float]:
    import dask.array as da

    x = da.from_array(volume(kind, shape), 128).persist()

    def ours():
        return sd.downsample(x, FACTORS).compute(num_workers=threads)

    def theirs():
        return (
            da.coarsen(np.mean, x, dict(enumerate(FACTORS)))
            .astype(kind)
            .compute(num_workers=threads)
        )

    check_close(kind, ours(), theirs(), rounding(x))
    return figures(ours, theirs)


def median(dtype: str, layout: str, threads: int, window: int = 3) -> dict[str, float]:
    image, opencv, inside = (
        images.photo(dtype, layout),
        peers.load("opencv"),
        slice(window // 2, -(window // 2)),
    )
    opencv.set_num_threads(threads)
    ours = functools.partial(sd.median_pool, image, window, stride=1, padding="same", layout=layout)
    theirs = opencv.median(image, window)
    check_close("the median", ours()[inside, inside], theirs()[inside, inside], 0)
    return figures(ours, theirs)


def _cases(measure, *rows, **named):
    for row in rows:
        title = " ".join(
            "x".join(map(str, part)) if isinstance(part, tuple) else str(part)
            for part in (*row, *named.values())
        )
        yield title, functools.partial(measure, *row, **named)


KINDS = ("uint8", "uint16", "float32")
PHOTOS = [(dtype, layout) for dtype in ("uint8", "float32") for layout in ("HWC", "HW")]
TABLES = {
    "Halving in memory, beside tinybrain": [
        *_cases(
            in_memory, *((kind, shape) for kind in (*KINDS, "labels") for shape in (SMALL, LARGE))
        )
    ],
    "Halving chunks of 128, beside dask.array.coarsen": [
        *_cases(in_chunks, *((kind, LARGE) for kind in KINDS))
    ],
    "Median of a 4K photo, beside OpenCV": [
        case for window in (3, 5) for case in _cases(median, *PHOTOS, window=window)
    ],
}


def run(options: Options, report: Report) -> None:
    for threads in options.threads:
        sd.set_num_threads(threads)
        for title, cases in TABLES.items():
            table = report.table(with_threads(title, threads), NOTE)
            for name, measure in cases:
                if options.selects(f"{title} {name}"):
                    table.add(name, measure(threads))
