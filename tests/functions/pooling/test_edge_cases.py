"""Inputs on which pooling is easy to get wrong, each run with channels first and last."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd


@pytest.fixture(params=["channels first", "channels last"])
def array(request, device):
    """Makes an N, C, ... array. Fewer than three axes are taken as one sample's one channel."""

    def make(values, dtype="float32"):
        x = np.array(values, dtype)
        x = x[None, None] if x.ndim < 3 else x
        if request.param == "channels first":
            return sd.asarray(x, device=device)
        return sd.asarray(np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1), device=device)

    return make


def assert_holds(result, expected, dtype="float32", rtol=0.0):
    expected = np.array(expected, dtype)
    expected = expected[None, None] if expected.ndim < 3 else expected
    if rtol:
        assert_allclose(np.asarray(result), expected, rtol=rtol, strict=True)
    else:
        assert_array_equal(np.asarray(result), expected, strict=True)


def assert_maxima(x, size, values, indices, pool=sd.max_pool, **options):
    """With and without indices, since those are different kernels."""
    assert_holds(pool(x, size, **options), values, x.dtype)
    y, found = pool(x, size, return_indices=True, **options)
    assert_holds(y, values, x.dtype)
    assert_holds(found, indices, "int64")


def test_ceil_mode_drops_a_window_that_starts_past_the_data(array):
    assert_maxima(array([4, 9, -2, 7, 5, 8]), 2, [9, 7], [1, 3], stride=3, ceil_mode=True)


def test_the_divisor_counts_padding_but_not_overhang(array):
    x = array([3, 6, 9, 12])
    y = sd.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=True)
    assert_holds(y, [3, 9, 6], rtol=1e-6)


def test_the_divisor_counts_padding_on_one_side(array):
    x = array([[6, 12], [18, 24], [30, 36]])
    y = sd.avg_pool(x, (3, 1), stride=1, padding=[[0, 2], [0, 0]], count_include_pad=True)
    assert_holds(y, [[18, 24], [16, 20], [10, 12]], rtol=1e-6)


def test_same_padding_allows_for_dilation(array):
    x, values, indices = array([1, 8, 3, 6, 5, 2]), [3, 6, 8, 3, 6, 5], [2, 3, 1, 2, 3, 4]
    assert_maxima(x, 2, values, indices, stride=1, dilation=3, padding="same_upper")


def test_same_padding_never_crops(array):
    assert_maxima(array(range(1, 9)), 2, [2, 6], [1, 5], stride=4, padding="same_upper")


def test_a_window_one_element_too_long_does_not_fit(array):
    with pytest.raises(sd.ShapeError, match="no window fits"):
        sd.max_pool(array([3, 5]), 3, stride=2)


def test_padding_may_exceed_half_of_an_undilated_window(array):
    x, values, indices = array([-4, -9, -1, -6, -3]), [-1, -6, -1, -6, -1], [2, 3, 2, 3, 2]
    assert_maxima(x, 3, values, indices, stride=1, padding=2, dilation=2)


def test_taps_that_straddle_the_only_row_are_refused(array):
    with pytest.raises(sd.ShapeError, match="touches no real cell"):
        sd.max_pool(array([[7, 2, 5]]), (2, 1), stride=1, padding=(1, 0), dilation=(2, 1))


def test_a_flat_picture_stays_flat_at_its_edges(array):
    y = sd.avg_pool(array(np.full((3, 5), 200), "uint8"), 2, ceil_mode=True)
    assert_holds(y, np.full((2, 3), 200), "uint8")


def test_nan_wins_from_any_position(array):
    x = array([nan, 1, 2, 1, nan, 2, 1, 2, nan, 1, 3, 2])
    assert_maxima(x, 3, [nan, nan, nan, 3], [0, 4, 8, 10])


def test_the_first_nan_takes_the_index(array):
    assert_maxima(array([[1, nan], [nan, inf]]), 2, [[nan]], [[1]])


def test_nan_wins_in_whole_and_partial_vectors(array):
    x = array(np.tile([[4, nan], [6, 5]], (1, 19, 1, 1)))
    assert_maxima(x, 2, np.full((1, 19, 1, 1), nan), np.ones((1, 19, 1, 1)))


def test_minus_infinity_beats_padding(array):
    assert_maxima(array([-inf] * 4), 3, [-inf, -inf], [0, 1], stride=2, padding=1)


def test_nan_and_infinity_stay_in_their_own_windows(array):
    y = sd.avg_pool(array([1, nan, 3, 5, 7, inf, 9, 11, 13]), 2, stride=1)
    assert_holds(y, [nan, nan, 4, 6, inf, inf, 10, 12])


def test_a_tie_goes_to_the_first_in_row_major_order(array):
    assert_holds(sd.max_pool_grad(array([[0, 7], [7, 7]]), array([[6]]), 2), [[0, 6], [0, 0]])


def test_an_element_that_wins_four_windows_gets_all_four_gradients(array):
    x, dy = array([[1, 2, 3], [4, 90, 5], [6, 7, 8]]), array([[1, 2], [4, 8]])
    assert_holds(sd.max_pool_grad(x, dy, 2, stride=1), [[0, 0, 0], [0, 15, 0], [0, 0, 0]])


def test_the_maximum_of_negative_integers_is_negative(array):
    planes = [
        [[-90, -53, -16, -23], [-60, -97, -79, -42]],
        [[-5, -34, -71, -108], [-68, -31, -8, -45]],
        [[-82, -94, -57, -20], [-19, -56, -93, -83]],
    ]
    values, indices = [[[[-53, -16]], [[-5, -8]], [[-19, -20]]]], [[[[1, 2]], [[0, 6]], [[4, 3]]]]
    assert_maxima(array([planes], "int32"), 2, values, indices)


def test_integer_halves_round_to_even(array):
    y = sd.avg_pool(array([0, 1, 1, 2, 2, 3, -1, 0, -2, -1, -3, -2], "int8"), 2)
    assert_holds(y, [0, 2, 2, 0, -2, -2], "int8")


def test_a_sum_of_bytes_may_pass_16_bits(array):
    assert_holds(sd.avg_pool(array(np.full((17, 17), 251), "uint8"), 17), [[251]], "uint8")


def test_a_sum_of_int64_may_pass_64_bits(array):
    assert_holds(sd.avg_pool(array([2**63 - 1, 2**63 - 3], "int64"), 2), [2**63 - 2], "int64")


def test_a_sum_of_float16_may_pass_its_range(array):
    x = array([[40000, 50016], [60000, 49984]], "float16")
    assert_holds(sd.avg_pool(x, 2), [[49984]], "float16")


def test_a_sum_of_bfloat16_does_not_stall_at_256(array):
    y = sd.adaptive_avg_pool(array(np.ones((18, 18)), sd.bfloat16), (1, 1))
    assert (y.dtype, y.tolist()) == (sd.bfloat16, [[[[1]]]])


@pytest.mark.parametrize(
    ("p", "x", "expected"),
    [(1, [-3, 4, -1, -2], [7, 3]), (1.5, [-4, 0], [4]), (inf, [2, -6, 0.5, 0.25], [6, 0.5])],
)
def test_norms_take_magnitudes(array, p, x, expected):
    assert_holds(sd.lp_pool(array(x), 2, p=p), expected, rtol=1e-6)


def test_a_norm_survives_squares_outside_float32(array):
    huge, tiny = 2.0**70, 2.0**-90
    y = sd.lp_pool(array([3 * huge, 4 * huge, 3 * tiny, 4 * tiny]), 2, p=2)
    assert_holds(y, [5 * huge, 5 * tiny], rtol=1e-6)


def test_adaptive_indices_start_again_in_each_plane(array):
    x = array(
        [
            [
                [[-89, -52, -15, 22, 59], [96, -78, -41, -4, 33], [70, 107, -67, -30, 7]],
                [[44, 81, -93, -56, -19], [18, 55, 92, -82, -45], [-8, 29, 66, 103, -71]],
                [[-34, 3, 40, 77, -97], [-60, -23, 14, 51, 88], [-86, -49, -12, 25, 62]],
            ],
            [
                [[99, -75, -38, -1, 36], [73, 110, -64, -27, 10], [47, 84, -90, -53, -16]],
                [[21, 58, 95, -79, -42], [-5, 32, 69, 106, -68], [-31, 6, 43, 80, -94]],
                [[-57, -20, 17, 54, 91], [-83, -46, -9, 28, 65], [102, -72, -35, 2, 39]],
            ],
        ]
    )
    values = [
        [[[96, 59], [107, 33]], [[92, 92], [92, 103]], [[40, 88], [14, 88]]],
        [[[110, 36], [110, 10]], [[95, 106], [69, 106]], [[17, 91], [102, 65]]],
    ]
    indices = [
        [[[5, 4], [11, 9]], [[7, 7], [7, 13]], [[2, 9], [7, 9]]],
        [[[6, 4], [6, 9]], [[2, 8], [7, 8]], [[2, 4], [10, 9]]],
    ]
    assert_maxima(x, (2, 2), values, indices, sd.adaptive_max_pool)


def test_adaptive_bins_are_uneven_and_overlap(array):
    assert_holds(sd.adaptive_avg_pool(array([1, 3, 8, 10, 20]), 3), [2, 7, 15], rtol=1e-6)


def test_adaptive_pooling_grows_one_axis_and_shrinks_another(array):
    x = array([[-89, -52, -15, 22, 59, 96, -78], [-41, -4, 33, 70, 107, -67, -30]])
    values = [[-15, 59, 96], [33, 107, 107], [33, 107, 107]]
    indices = [[2, 4, 5], [9, 11, 11], [9, 11, 11]]
    assert_maxima(x, (3, 3), values, indices, sd.adaptive_max_pool)


def test_overlapping_gradients_in_a_volume_repeat_bit_for_bit(array, request):
    before = sd.get_num_threads()
    request.addfinalizer(lambda: sd.set_num_threads(before))
    x = array(np.zeros((1, 1, 3, 3, 3)))
    dy = array(np.reshape([-89, -52, -15, 22, 59, 96, -78, -41], (1, 1, 2, 2, 2)) / 7)
    fifty_sixths = [
        [[-89, -141, -52], [-104, -134, -30], [-15, 7, 22]],
        [[-30, 14, 44], [-123, -98, 25], [-93, -112, -19]],
        [[59, 155, 96], [-19, 36, 55], [-78, -119, -41]],
    ]
    runs = []
    for threads in (1, 2, 2):
        sd.set_num_threads(threads)
        runs.append(np.asarray(sd.avg_pool_grad(x, dy, 2, stride=1)))
    assert_allclose(runs[0], np.array([[fifty_sixths]]) / 56, atol=1e-6)
    assert runs[0].tobytes() == runs[1].tobytes() == runs[2].tobytes()
