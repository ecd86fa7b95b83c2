"""Refusals name the function that was called, what it received and what it needed."""

import pytest

import strida as sd

X = sd.ones((2, 3), dtype=sd.float32)
BYTES = sd.ones(3, dtype=sd.uint8)

REFUSALS = [
    (lambda: X + X.T, sd.ShapeError, r"add: shapes \(2, 3\) and \(3, 2\) do not broadcast"),
    (lambda: X & X, sd.DTypeError, "bitwise_and: it is not defined for float32 and float32"),
    (lambda: BYTES + 256, sd.DTypeError, "add: Python integer 256 out of bounds for uint8"),
    (lambda: sd.where(X > 0, BYTES, -1), sd.DTypeError, "where: .*-1 out of bounds for uint8"),
    (lambda: sd.exp("1"), sd.DTypeError, "exp: this str has type <U1"),
    (lambda: sd.clip(BYTES, 0.5), sd.DTypeError, "clip: the result is uint8"),
    (lambda: sd.sum(X, axis=2), sd.BoundsError, "sum: axis 2 is out of range for an array with 2"),
    (lambda: sd.sum(X, axis=[0, -2]), sd.ShapeError, "sum: .* name an axis twice"),
    (lambda: sd.sum(X, dtype="str"), sd.DTypeError, "sum: dtype must be one of"),
    (lambda: sd.mean(X, axis=0.5), sd.DTypeError, "mean: axis must be an integer, not 0.5"),
    (lambda: sd.std(X, axis=2), sd.BoundsError, "std: axis 2 is out of range"),
    (lambda: sd.max(X[:0]), sd.ShapeError, "max: it needs at least one element"),
    (lambda: sd.cumulative_sum(X), sd.ArgumentError, "cumulative_sum: .*needs `axis`"),
    (lambda: sd.reshape(X, (4, 2)), sd.ShapeError, "reshape: .*6 elements, which do not fill"),
    (lambda: sd.reshape(X, (-2, 3)), sd.ShapeError, "reshape: .*no other negative extent"),
    (lambda: sd.permute_dims(X, (0,)), sd.ShapeError, "permute_dims: .*each of the 2 axes"),
    (lambda: sd.squeeze(X, axis=0), sd.ShapeError, "squeeze: .*must have extent 1"),
    (lambda: sd.expand_dims(X, axis=3), sd.BoundsError, "expand_dims: axis 3 is out of range"),
    (lambda: sd.broadcast_to(X, (2, 4)), sd.ShapeError, "broadcast_to: .*do not broadcast"),
    (lambda: sd.broadcast_along(BYTES, (3, 2)), sd.ShapeError, r"broadcast_along: .*shape \(2,\)"),
    (lambda: BYTES.mT, sd.ShapeError, "matrix_transpose: it needs a matrix"),
    (lambda: sd.concat([X, X.T]), sd.ShapeError, "concat: .*may differ only on axis 0"),
    (lambda: sd.concat([]), sd.ArgumentError, "concat: it needs at least one array"),
    (lambda: sd.stack([X, X.T]), sd.ShapeError, "stack: the arrays need one shape"),
    (lambda: X @ X, sd.ShapeError, r"matmul: .*columns of the first \(3\).*second \(2\)"),
    (lambda: sd.tensordot(X, X, axes=1), sd.ShapeError, "tensordot: .*do not match"),
    (lambda: sd.distance(X, X, "l2"), sd.ArgumentError, "distance: metric must be one of"),
    (lambda: sd.pairwise_distance(X, X.T), sd.ShapeError, r"pairwise_distance: .*\(2,\) in y"),
    (lambda: X.copy(order="K"), sd.ArgumentError, "copy: order must be one of 'C', 'F'"),
    (lambda: X.subtensors(2), sd.BoundsError, "subtensors: axis 2 is out of range"),
    (lambda: sd.astype(X * 1j, sd.int8), sd.DTypeError, "astype: .*drop the imaginary part"),
    (lambda: sd.zeros((2, -1)), sd.ShapeError, "zeros: .*negative extent"),
    (lambda: sd.zeros(2.5), sd.DTypeError, "zeros: .*must be an integer, not 2.5"),
    (lambda: sd.zeros(2**50), sd.DeviceError, "zeros: Unable to allocate"),
    (lambda: sd.ones(1, device="gpu"), sd.DeviceError, "ones: no device is named 'gpu'"),
    (lambda: sd.full(1, 300, dtype=sd.uint8), sd.DTypeError, "full: .*300 out of bounds"),
    (lambda: sd.arange(300, dtype=sd.uint8), sd.DTypeError, "arange: .*299 out of bounds"),
    (lambda: sd.asarray([1], copy=False), sd.ArgumentError, "asarray: copy=False"),
    (lambda: sd.linalg.inv(X), sd.ShapeError, "inv: it needs a square matrix"),
    (lambda: sd.linalg.inv(X[:, :2]), sd.LinAlgError, "inv: Singular matrix"),
    (lambda: sd.linalg.cross(X.T, X.T), sd.ShapeError, "cross: the vectors need 3 elements"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS)
def test_a_refusal_explains_itself(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


def test_lists_serve_for_tuples():
    assert sd.sum(X, axis=[0, 1]).item() == 6
    assert sd.argmax(X, axis=[0, 1]).item() == 0
    assert sd.squeeze(X[:1], axis=[0]).shape == (3,)
