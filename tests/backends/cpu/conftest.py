import pytest

from strida.backends.cpu.pooling import tiles, views


@pytest.fixture
def as_if_large(monkeypatch):
    """Gives small arrays the many tiles, prefetches and uncached stores of large ones."""

    def apply():
        for name in ("SMALLEST_SHARED_BYTES", "SMALLEST_TILE_BYTES", "LONGEST_ROW_BYTES"):
            monkeypatch.setattr(tiles, name, 1)
        for name in ("SMALLEST_PREFETCHED_BYTES", "SMALLEST_UNCACHED_BYTES"):
            monkeypatch.setattr(views, name, 1)

    return apply
