import subprocess
import sys

import numpy as np
import pytest
from PIL import Image


@pytest.mark.slow
def test_the_median_takes_the_noise_away(pytestconfig, tmp_path):
    script = pytestconfig.rootpath / "examples" / "filter_photo.py"
    subprocess.run([sys.executable, script, tmp_path / "y.png"], check=True)
    sheet = np.asarray(Image.open(tmp_path / "y.png"), float)
    noisy, median = (np.abs(np.diff(sheet[40:180, x : x + 140])).mean() for x in (15, 177))
    assert median < noisy / 2
