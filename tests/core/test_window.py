import itertools

import pytest

import strida as sd
from strida.core.window import bins, same_padding, sliding


@pytest.mark.parametrize("size", range(1, 5))
def test_a_geometry_is_refused_exactly_when_a_window_has_no_real_tap(size):
    grid = itertools.product(range(1, 4), range(1, 4), range(1, 7), range(8), range(8))
    for window, stride, dilation, before, after in grid:
        extent = (window - 1) * dilation + 1
        starts = range(-before, size + after - extent + 1, stride)
        taps = [range(start, start + extent, dilation) for start in starts]
        if taps and all(set(elements) & set(range(size)) for elements in taps):
            windows = sliding(size, window, stride, dilation, (before, after), False)
            assert [windows.taps(i) for i in range(windows.outputs)] == taps
            assert windows.clipped == (taps[0][0] < 0 or taps[-1][-1] >= size)
        else:
            with pytest.raises(sd.ShapeError, match="no real cell" if taps else "no window fits"):
                sliding(size, window, stride, dilation, (before, after), False)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_same_padding_gives_one_window_for_each_stride(ceil_mode):
    for size, window, stride in itertools.product(range(1, 12), range(1, 6), range(1, 6)):
        padding = same_padding(size, window, stride, odd_element_first=False)
        assert min(padding) >= 0
        windows = sliding(size, window, stride, 1, padding, ceil_mode)
        assert windows.outputs == len(range(0, size, stride))


def test_bins_cover_the_axis_and_keep_within_their_bound():
    for size, outputs in itertools.product(range(1, 20), repeat=2):
        windows = bins(size, outputs)
        taps = [windows.taps(i) for i in range(outputs)]
        assert set().union(*taps) == set(range(size))
        assert all(1 <= len(elements) <= windows.window for elements in taps)
