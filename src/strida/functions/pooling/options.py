"""Checks the options of the pooling functions and turns them into operator attributes."""

import dataclasses
import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.core.dtypes import as_number
from strida.core.errors import ArgumentError
from strida.core.layout import check_layout
from strida.core.pool_config import (
    AdaptiveConfig,
    Padding,
    PoolConfig,
    Sizes,
    as_shape,
    flag,
    sizes,
)
from strida.ops.pooling.attributes import TIE_RULES, Pooling
from strida.ops.pooling.unpool import Unpooling
from strida.tensor.dispatch import Parser

# In the order in which the parsers take them.
_SLIDING_DEFAULTS: dict[str, object] = {
    "window": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False,
    "layout": None, "nodata": None,
}  # fmt: skip
_ADAPTIVE_DEFAULTS: dict[str, object] = {"output_size": None, "layout": None}


def sliding(reducer: str, *extra_names: str) -> Parser:
    """A parser of the seven common options, followed by the named ones."""

    def parse(*options: Any) -> Pooling:
        nodata = None if options[6] is None else as_number(options[6], "nodata")
        extras = _extras(extra_names, options[7:])
        return Pooling(reducer, _config(*options[:6]), nodata, **extras)

    return parse


def adaptive(reducer: str, *extra_names: str) -> Parser:
    def parse(output_size: Sizes, layout: str | None, *extras: object) -> Pooling:
        config = AdaptiveConfig.of(output_size, _layout(layout))
        return Pooling(reducer, config, **_extras(extra_names, extras))

    return parse


def attributes_of(operator: str, **options: object) -> Pooling:
    """From the keywords of the public function of this name."""
    reducer = operator.removeprefix("adaptive_").partition("_")[0]
    extras = {name: options.pop(name) for name in _CHECKS if name in options}
    if operator.startswith("adaptive_"):
        parse, common = adaptive(reducer, *extras), _ADAPTIVE_DEFAULTS | options
    else:
        parse, common = sliding(reducer, *extras), _SLIDING_DEFAULTS | options
    pooling: Pooling = parse(*common.values(), *extras.values())
    return pooling


def with_input_shape(shape: Sequence[int], parse: Parser, *options: object) -> Pooling:
    pooling: Pooling = parse(*options)
    return pooling._replace(input_shape=as_shape(shape))


def unpooling(output_size: Sizes, layout: str | None) -> Unpooling:
    return Unpooling(sizes(output_size, "output_size", least=0), _layout(layout))


def _config(
    window: Sizes | PoolConfig,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    layout: str | None,
) -> PoolConfig:
    geometry: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    if not isinstance(window, PoolConfig):
        return PoolConfig(window, layout=layout, **geometry)
    for name, value in geometry.items():
        if not np.array_equal(value, getattr(PoolConfig, name)):
            raise ArgumentError(f"{name} was given beside a PoolConfig; put it in the PoolConfig")
    if layout is None:
        return window
    if window.layout not in (None, layout):
        raise ArgumentError(f"layout is {layout!r}, but the PoolConfig's is {window.layout!r}")
    return dataclasses.replace(window, layout=layout)


def _layout(layout: str | None) -> str | None:
    if layout is not None:
        check_layout(layout)
    return layout


def _ties(value: object, name: str) -> str:
    if not isinstance(value, str) or value not in TIE_RULES:
        raise ArgumentError(f"{name} must be one of {', '.join(TIE_RULES)}, but got {value!r}")
    return value


def _exponent(value: float, name: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value > 0:
        raise ArgumentError(f"{name} must be a number above zero, or inf, but got {value!r}")
    return math.inf if value > sys.float_info.max else float(value)


_CHECKS = {"ties": _ties, "p": _exponent, "return_indices": flag, "count_include_pad": flag}


def _extras(names: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
    # Gradients leave out the last option, return_indices.
    return {name: _CHECKS[name](value, name) for name, value in zip(names, values, strict=False)}
