import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run compiles afresh, and leaves the user's cache alone."""
    os.environ["STRIDA_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
