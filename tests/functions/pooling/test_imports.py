import os
import subprocess
import sys

OPTIONAL = {
    "PIL", "cupy", "dask", "h5py", "ml_dtypes", "onnx", "pyopencl", "rich", "scipy", "skimage",
    "torch", "typer",
}  # fmt: skip

PROGRAM = """
import sys
import numpy as np
import strida as sd

x = np.float32([[[1, 5, 3, 2]]])
print(sd.max_pool_grad(x, sd.max_pool(x, 2), 2).tolist())
print(*sys.modules)
"""


def test_pooling_needs_no_optional_package_and_no_program_on_the_path(tmp_path):
    # An empty cache, so that the kernels are really compiled.
    environment = {**os.environ, "PATH": "", "STRIDA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    result, modules = printed.splitlines()
    assert result == "[[[0.0, 5.0, 3.0, 0.0]]]"
    assert not OPTIONAL & set(modules.split())
