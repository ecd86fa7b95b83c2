"""The memory behind a tensor."""

from strida.core.dtypes import Array
from strida.core.errors import ArgumentError


class Storage:
    """A tensor's elements. All access goes through `read` and `write`, which state the intent."""

    __slots__ = ("_host",)

    def __init__(self, host: Array) -> None:
        self._host = host

    def read(self) -> Array:
        return self._host

    def write(self) -> Array:
        if not self._host.flags.writeable:
            raise ArgumentError("cannot write into a read-only array")
        return self._host
