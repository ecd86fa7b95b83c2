"""The record of the operators that compiled graphs leave to PyTorch."""

_left: dict[str, str] = {}


def note_fallback(operator: str, reason: str) -> None:
    _left[operator] = reason


def fallbacks(*, clear: bool = False) -> dict[str, str]:
    """The operators that `torch.compile(backend="strida")` has left to PyTorch, with the reasons.

    It covers all that this process has compiled since the last call with `clear`. A backward pass
    is compiled when it first runs.
    """
    found = dict(sorted(_left.items()))
    if clear:
        _left.clear()
    return found
