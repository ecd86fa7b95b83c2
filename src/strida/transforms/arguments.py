"""The arguments of a call of a jitted function: which are run-time inputs, and which are static."""

from collections.abc import Collection, Hashable

import numpy as np

from strida.core.device import Device, DeviceArray
from strida.core.dtypes import FLOAT32, FLOAT64, INT64, Array
from strida.core.errors import DTypeError, blame
from strida.functions.views import broadcast_to
from strida.tensor.devices import CPU
from strida.tensor.on_device import any_stored, common_device, on_device
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor, as_array, as_tensor
from strida.transforms import objects, trees
from strida.transforms.fingerprints import fingerprint

# The role of a leaf. Arrays and numbers are run-time inputs, and all else is static. A frozen leaf
# is static whatever it is, because `static_argnames` names its argument.
ARRAY, NUMBER, STATIC, FROZEN = range(4)
INPUT_ROLES = (ARRAY, NUMBER)
_ROLES_BY_TYPE = {Tensor: ARRAY, np.ndarray: ARRAY, int: NUMBER, float: NUMBER, complex: NUMBER}


class CallArguments:
    """The leaves of the pair (positional arguments, keyword arguments), each with its role."""

    __slots__ = ("leaves", "roles", "structure")

    def __init__(self, positional: tuple[object, ...], named: dict[str, object]) -> None:
        self.leaves, self.structure = trees.flatten((positional, named))
        self.roles = []
        for leaf in self.leaves:
            role = _ROLES_BY_TYPE.get(type(leaf))
            if role is None:
                role = ARRAY if objects.is_array(leaf) else STATIC
            self.roles.append(role)

    def freeze(self, positions: Collection[int]) -> None:
        for position in positions:
            self.roles[position] = FROZEN

    def device(self) -> Device:
        if not any_stored(self.leaves):
            return CPU
        pairs = zip(self.leaves, self.roles, strict=True)
        with blame("jit"):
            return common_device([leaf for leaf, role in pairs if role == ARRAY])

    def split(
        self, device: Device, is_dynamic: bool = False
    ) -> tuple[Hashable, list[Array | DeviceArray]]:
        """The signature, which is all that a trace depends on, and the inputs on the device."""
        signature: list[Hashable] = [self.structure, device]
        inputs = []
        for position, leaf in enumerate(self.leaves):
            role = self.roles[position]
            if role not in INPUT_ROLES:
                signature.append(_static_key(leaf, role))
                continue
            value = leaf if role == ARRAY else _number_as_array(leaf, device)
            array = as_array(value) if device is CPU else on_device(as_tensor(value), device)
            inputs.append(array)
            signature.append((role, len(array.shape) if is_dynamic else array.shape, array.dtype))
        return tuple(signature), inputs

    def static_objects(self) -> dict[int, object]:
        """The static leaves that may hold arrays, by position."""
        return {
            position: leaf
            for position, leaf in enumerate(self.leaves)
            if self.roles[position] not in INPUT_ROLES and type(leaf) not in objects.ATOMS
        }

    def read_only_leaves(self) -> list[object]:
        """The leaves, with a read-only view in place of each concrete array that is an input."""
        return [
            broadcast_to(x := as_tensor(leaf), x.shape)
            if role == ARRAY and not isinstance(leaf, Symbolic)
            else leaf
            for leaf, role in zip(self.leaves, self.roles, strict=True)
        ]


def _static_key(leaf: object, role: int) -> Hashable:
    if type(leaf).__hash__ is None:
        raise DTypeError(
            "jit: an argument that is static, or is not an array, must be hashable, and a "
            f"{type(leaf).__name__} is not"
        )
    return fingerprint(leaf, freezes=role == FROZEN)


def _number_as_array(number: object, device: Device) -> Array:
    if type(number) is float and not device.has_type(FLOAT64):
        return np.array(number, FLOAT32)
    try:
        return np.array(number, INT64 if type(number) is int else None)
    except OverflowError:
        raise DTypeError(f"jit: {number} does not fit int64; name it in static_argnames") from None
