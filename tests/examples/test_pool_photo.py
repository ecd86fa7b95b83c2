import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image


@pytest.mark.slow
def test_it_draws_three_panels_and_prints_both_rates(pytestconfig, tmp_path):
    script = pytestconfig.rootpath / "examples" / "pool_photo.py"
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    timed = re.findall(r"^(\w+) +[\d.]+ ms +[\d.]+ GB/s$", printed, re.MULTILINE)
    assert timed == ["forward", "backward"]

    with Image.open(tmp_path / "out" / "pooling.png") as picture:
        band = np.asarray(picture)[36 : 36 + 256]
    photo, pooled, gradient = band[:, 12:524], band[:128, 536:792], band[:, 804:1316]
    assert pooled.mean() > photo.mean() > gradient.mean() > 0
    # There is one window for every four pixels, and each has one winner.
    assert (gradient == 0).mean() >= 0.74
