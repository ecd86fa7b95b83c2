"""Max-pool a photo, send a gradient back through the pooling, and draw all three.

Usage: python examples/pool_photo.py [PICTURE]    (default: out/pooling.png)
"""

import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage import data

import strida as sd

POOLING = sd.PoolConfig(3, stride=2, padding=1, layout="HWC")
MARGIN = 12
CAPTION_HEIGHT = 36


def report(name: str, call: Callable[[], object], *arrays: np.ndarray) -> None:
    """Print the time of a warm call, and the rate at which it reads and writes `arrays`."""
    seconds = statistics.median(timeit.repeat(call, number=1, repeat=25))
    rate = sum(array.nbytes for array in arrays) / seconds / 1e9
    print(f"{name:<9}{seconds * 1e3:8.3f} ms {rate:7.1f} GB/s")


def side_by_side(panels: dict[str, np.ndarray]) -> Image.Image:
    """Pictures with values from 0 to 1, each at its true size under its caption."""
    width = sum(panel.shape[1] + MARGIN for panel in panels.values()) + MARGIN
    height = max(panel.shape[0] for panel in panels.values()) + CAPTION_HEIGHT + MARGIN
    sheet = Image.new("RGB", (width, height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(size=16)
    left = MARGIN
    for caption, panel in panels.items():
        pen.text((left, 10), caption, fill="black", font=font)
        pixels = np.rint(panel.clip(0, 1) * 255).astype(np.uint8)
        sheet.paste(Image.fromarray(pixels), (left, CAPTION_HEIGHT))
        left += panel.shape[1] + MARGIN
    return sheet


def main(picture: Path) -> None:
    x = data.astronaut().astype(np.float32) / 255
    y = np.asarray(sd.max_pool(x, POOLING))
    # y is the gradient of the loss sum(y**2) / 2, so each winning pixel gets its own colour back.
    dy = y.copy()
    dx = np.asarray(sd.max_pool_grad(x, dy, POOLING))

    print(f"Max pooling, 3x3 with stride 2: {x.shape} -> {y.shape} {x.dtype}")
    print(sd.device("cpu").description)
    report("forward", lambda: sd.max_pool(x, POOLING), x, y)
    report("backward", lambda: sd.max_pool_grad(x, dy, POOLING), x, dy, dx)

    panels = {"Input": x, "Max pool, 3x3, stride 2": y, "Gradient: the pixels that won": dx}
    picture.parent.mkdir(parents=True, exist_ok=True)
    side_by_side(panels).save(picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/pooling.png"))
