import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from strida.chunked.jobs import key_of
from strida.volumes import raw
from strida.volumes.formats import npy


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("sieved_bytes", [0, 200, 2**20])
def test_any_box_of_a_raw_file(order, sieved_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "MOST_SIEVED_BYTES", sieved_bytes)
    rng = np.random.default_rng(0)
    x = np.asarray(rng.integers(0, 60000, (3, 4, 5, 6)), ">u2", order)
    np.save(tmp_path / "x.npy", x)
    store = npy.open_npy(tmp_path / "x.npy")
    for _ in range(40):
        box = tuple(tuple(sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in x.shape)
        kept = store.read(box)
        assert_array_equal(store.peek(box), x[key_of(box)], strict=True)
        store.peek(store.whole)
        assert_array_equal(kept, x[key_of(box)], strict=True)
    assert_array_equal(pickle.loads(pickle.dumps(store)).peek(store.whole), x)
