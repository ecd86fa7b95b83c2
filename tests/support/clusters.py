"""A Dask cluster of two processes on the loopback address."""

from contextlib import contextmanager

import distributed


@contextmanager
def two_workers():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client
