"""Add noise to a photo, run four filters on it, and draw them side by side.

Usage: python examples/filter_photo.py [PICTURE]    (default: out/filters.png)
"""

import sys
from pathlib import Path

import numpy as np
from pool_photo import side_by_side
from skimage import data

import strida as sd
from strida import ndimage


def main(picture: Path) -> None:
    clean = np.asarray(sd.downsample(data.coins()[:, :300], 2))
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(clean.shape) < 0.1, rng.integers(0, 256, clean.shape, "u1"), clean)
    median = ndimage.median_filter(noisy, 3)
    disc = np.hypot(*np.mgrid[-15:16, -15:16]) <= 15
    panels = {
        "Noisy": noisy,
        "Median": median,
        "Gaussian": ndimage.gaussian_filter(noisy, 2),
        "Median, maximum": ndimage.maximum_filter(median, 5),
        "Median, top-hat": ndimage.white_tophat(median, footprint=disc),
    }
    picture.parent.mkdir(parents=True, exist_ok=True)
    side_by_side({name: panel / 255 for name, panel in panels.items()}).convert("L").save(picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/filters.png"))
