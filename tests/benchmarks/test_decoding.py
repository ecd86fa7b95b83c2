import pytest

from benchmarks.checks import Mismatch, check_tokens


@pytest.mark.parametrize("tokens", [[1, 3], [1], [1, 2, 3]])
def test_other_fewer_or_more_tokens_are_a_mismatch(tokens):
    check_tokens("same", tokens, list(tokens))
    with pytest.raises(Mismatch):
        check_tokens("other", tokens, [1, 2])
