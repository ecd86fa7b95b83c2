import numpy as np
import pytest

import strida as sd
from benchmarks import streaming
from tests.support.problems import run_launches


@pytest.mark.parametrize(("reads", "writes"), [(5000, 1237), (1237, 5000), (3000, 3000), (900, 1)])
def test_the_baseline_reads_and_writes_every_line(reads, writes):
    def stream(source):
        result = np.full((writes, streaming.LINE), 7, np.uint32)
        run_launches([streaming.launch(reads, writes)], (source, result), sd.device("cpu"))
        return result

    source = np.zeros((reads, streaming.LINE), np.uint32)
    assert not stream(source).any()
    for line in (0, reads // 3, reads - 1):
        source[:] = 0
        source[line] = 1
        assert stream(source).any()
