import pytest

import strida as sd
from strida.core.errors import blame


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (sd.ShapeError, ValueError),
        (sd.ArgumentError, ValueError),
        (sd.DTypeError, TypeError),
        (sd.BoundsError, IndexError),
    ],
)
def test_an_error_is_also_the_builtin_that_callers_expect(error, builtin):
    assert issubclass(error, sd.StridaError)
    assert issubclass(error, builtin)


def test_blame_names_the_outermost_first():
    with pytest.raises(sd.ShapeError, match=r"^max_pool: axis 2: too short$"):
        with blame("max_pool"), blame("axis 2"):
            raise sd.ShapeError("too short")
