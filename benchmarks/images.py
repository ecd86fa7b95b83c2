"""Filtering and halving a 4K photo, beside OpenCV."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

import strida as sd
from benchmarks import peers
from benchmarks.arrays import aligned_copy
from benchmarks.checks import SUM_TOLERANCE, check_close, checked_note
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.streaming import streamer
from benchmarks.timing import Call, best_times

HEIGHT, WIDTH = 2160, 3840
SMALL, LARGE = 7, 63
FILTERS = [("max", SMALL), ("max", LARGE), ("avg", SMALL), ("avg", LARGE), ("halve", 2)]
RATIOS = {"vs OpenCV": min, "x stream": max}
NOTE = (
    f"A {HEIGHT}x{WIDTH} photo. Max and average have stride 1 and keep its size, beside `dilate` "
    'and `blur`; halving is beside `resize` with `INTER_AREA`. "vs OpenCV" is OpenCV\'s time '
    "over strida's, so higher is better."
)


@dataclass(frozen=True)
class Task:
    op: str
    window: int
    dtype: str
    layout: str

    @property
    def name(self) -> str:
        op = self.op if self.op == "halve" else f"{self.op}{self.window}"
        return f"photo {op} {self.dtype} {self.layout}"


TASKS = [
    Task(op, window, dtype, layout)
    for dtype in ("uint8", "float32")
    for layout in ("HWC", "HW")
    for op, window in FILTERS
]


def run(options: Options, report: Report) -> None:
    with_opencv = "opencv" in options.peers
    note = f"{NOTE} {checked_note('OpenCV' if with_opencv else None)}"
    for threads in options.threads:
        sd.set_num_threads(threads)
        table = report.table(with_threads("Images", threads), note, RATIOS)
        times = {}
        for task in (task for task in TASKS if options.selects(task.name)):
            times[task] = seconds = measure(task, with_opencv, threads)
            group = "halving" if task.op == "halve" else "stride 1"
            table.add(task.name, milliseconds(seconds) | ratios(seconds), [group])
        table.print_summary()
        report_window_cost(times, threads, report)


@cache
def photo(dtype: str, layout: str) -> np.ndarray:
    # Imported here so that the other suites run without them.
    from PIL import Image
    from skimage import data

    picture = Image.fromarray(data.coffee()).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    pixels = np.asarray(picture if layout == "HWC" else picture.convert("L"))
    return aligned_copy(pixels if dtype == "uint8" else pixels.astype(dtype) / 255)


def measure(task: Task, with_opencv: bool, threads: int) -> dict[str, float]:
    image = photo(task.dtype, task.layout)
    contenders = {"strida": strida_call(task, image)}
    result = np.asarray(contenders["strida"]())
    if with_opencv:
        contenders["OpenCV"] = opencv_call(task, image, threads)
        check(task, result, contenders["OpenCV"]())
    contenders["stream"] = streamer(image, result.nbytes)
    del result  # back to strida's buffer pool, as between any two timed calls
    return best_times(contenders)


def strida_call(task: Task, image: np.ndarray) -> Call:
    if task.op == "halve":
        return lambda: sd.avg_pool(image, task.window, layout=task.layout)
    pool = sd.max_pool if task.op == "max" else sd.avg_pool
    return lambda: pool(image, task.window, stride=1, padding="same", layout=task.layout)


def opencv_call(task: Task, image: np.ndarray, threads: int) -> Call:
    opencv = peers.load("opencv")
    opencv.set_num_threads(threads)
    equivalents = {"max": opencv.dilate, "avg": opencv.blur, "halve": opencv.shrink}
    return equivalents[task.op](image, task.window)


def check(task: Task, result: np.ndarray, expected: np.ndarray) -> None:
    if task.op == "avg":
        # OpenCV mirrors the image at its borders, where strida averages the pixels that exist.
        inside = slice(task.window // 2, -(task.window // 2))
        result, expected = result[inside, inside], expected[inside, inside]
    # OpenCV rounds integer halves up and divides in fixed point; strida rounds exactly, to even.
    rounding = 1 if task.dtype == "uint8" else SUM_TOLERANCE
    check_close(f"{task.name}: strida", result, expected, 0 if task.op == "max" else rounding)


def ratios(seconds: dict[str, float]) -> dict[str, float]:
    ours = seconds["strida"]
    figures = {"vs OpenCV": seconds["OpenCV"] / ours} if "OpenCV" in seconds else {}
    return figures | {"x stream": ours / seconds["stream"]}


def report_window_cost(times: dict[Task, dict[str, float]], threads: int, report: Report) -> None:
    title = with_threads("Cost of a wide window", threads)
    note = f"The time at {LARGE}x{LARGE} over the time at {SMALL}x{SMALL}, so lower is better."
    table = report.table(title, note, {"strida": max})
    for task, large in times.items():
        if task.window == LARGE and (small := times.get(replace(task, window=SMALL))):
            table.add(task.name, {who: large[who] / small[who] for who in large if who != "stream"})
    table.print_summary()
