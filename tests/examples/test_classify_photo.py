import subprocess
import sys

import pytest


@pytest.mark.slow
def test_it_knows_a_cat(pytestconfig, tmp_path):
    script = pytestconfig.rootpath / "examples" / "classify_photo.py"
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert all("cat" in line for line in printed.splitlines()) and printed.count("%") == 3
