"""Zarr arrays in folders.

zarr's own reads and writes pass through one event loop, at about a millisecond for each chunk. So
chunks that are plain compressed files go straight to their codecs, in the caller's thread.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strida.chunked.jobs import Box, key_of, shape_of
from strida.core.dtypes import Array, DType
from strida.core.rounding import ceil_div
from strida.core.spec import Spec
from strida.volumes.stores import Order, Store, from_extra

NAMES = {"N": "t", "C": "c", "D": "z", "H": "y", "W": "x", "L": "l"}
NAMES_KEY = "_ARRAY_DIMENSIONS"  # Zarr 2 has no place for them, so xarray made this one.
SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # In the order of Blosc's numbers for them.


class _Encoding(NamedTuple):
    dtype: DType
    order: Order
    compressor: Any  # One of numcodecs', or None.


def _plain_encoding(metadata: Any) -> _Encoding | None:
    """None for shards, filters, and whatever else is left to zarr."""
    dtype = metadata.dtype.to_native_dtype()
    if metadata.zarr_format == 2:
        return None if metadata.filters else _Encoding(dtype, metadata.order, metadata.compressor)
    first, *others = (codec.to_dict() for codec in metadata.codecs)
    names = [codec["name"] for codec in others]
    if first["name"] != "bytes" or names not in ([], ["blosc"], ["gzip"], ["zstd"]):
        return None
    dtype = dtype.newbyteorder(first.get("configuration", {}).get("endian", "="))
    if not others:
        return _Encoding(dtype, "C", None)
    options = {"id": names[0], **others[0]["configuration"]}
    if "shuffle" in options:
        options["shuffle"] = SHUFFLES.index(options["shuffle"])
    return _Encoding(dtype, "C", from_extra("numcodecs").get_codec(options))


class ZarrArray(Store):
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        super().__init__(path, self.opened.shape, self.opened.dtype)
        self.chunks, self.shards = self.opened.chunks, self.opened.shards or self.opened.chunks
        self._encoding, self._fill = _plain_encoding(self.opened.metadata), self.opened.fill_value
        self.order = self._encoding.order if self._encoding else "C"

    @functools.cached_property
    def opened(self) -> Any:
        zarr = from_extra("zarr")
        from_extra("imagecodecs.numcodecs").register_codecs(verbose=False)
        return zarr.open_array(zarr.storage.LocalStore(self.path), mode="r+")

    @property
    def names(self) -> list[str] | None:
        found = getattr(self.opened.metadata, "dimension_names", None) or self.opened.attrs.get(
            NAMES_KEY
        )
        return list(found) if found else None

    def _chunks_in(self, box: Box) -> Iterator[tuple[str, Box, Box]]:
        """Each one's file, its whole box, and the part of that within `box`."""
        axes = [
            [
                (n, (n * size, (n + 1) * size), (max(a, n * size), min(b, (n + 1) * size)))
                for n in range(a // size, ceil_div(b, size))
            ]
            for (a, b), size in zip(box, self.chunks, strict=True)
        ]
        for parts in itertools.product(*axes):
            place, chunk, common = zip(*parts, strict=True)
            yield f"{self.path}/{self.opened.metadata.encode_chunk_key(place)}", chunk, common

    def _read(self, box: Box) -> Array:
        if self._encoding is None:
            return np.asarray(self.opened[key_of(box)])
        block = np.empty(shape_of(box), self.dtype, self.order)
        for file, chunk, common in self._chunks_in(box):
            cells = _decoded(file, self._encoding, chunk, self._fill)
            if chunk == box:
                return cells
            block[key_of(common, box)] = cells[key_of(common, chunk)]
        return block

    def _write(self, box: Box, block: Array) -> None:
        """The box has whole chunks. They are not written atomically, since this is a draft."""
        if self._encoding is None:
            self.opened[key_of(box)] = block
            return
        dtype, order, compressor = self._encoding
        for file, chunk, common in self._chunks_in(box):
            cells = np.full(self.chunks, self._fill or 0, dtype, order)
            flat = cells.reshape(-1, order=order)
            bits = flat.view(f"u{dtype.itemsize}")
            blank = bits[0]
            cells[key_of(common, chunk)] = block[key_of(common, box)]
            # As in zarr, a chunk that holds only the fill value has no file.
            if self._fill is None or bits[0] != blank or (bits != blank).any():
                Path(file).parent.mkdir(parents=True, exist_ok=True)
                Path(file).write_bytes(compressor.encode(cells) if compressor else flat.tobytes())


def _decoded(file: str, encoding: _Encoding, chunk: Box, fill: Any) -> Array:
    try:
        with open(file, "rb", buffering=0) as opened:
            content = opened.readall()
    except FileNotFoundError:
        return np.full(shape_of(chunk), fill or 0, encoding.dtype, encoding.order)
    content = encoding.compressor.decode(content) if encoding.compressor else content
    return np.frombuffer(content, encoding.dtype).reshape(shape_of(chunk), order=encoding.order)


def create_zarr(path: Path, spec: Spec, like: Store | None, layout: str) -> ZarrArray:
    """From a Zarr array it takes the format, the chunks, the compression and the names."""
    options: dict[str, Any] = {}
    names = [NAMES[letter] for letter in layout]
    if isinstance(like, ZarrArray):
        source, names = like.opened, like.names or names
        options = {
            "chunks": source.chunks,
            "shards": source.shards,
            "compressors": source.compressors or None,
        }
        options["zarr_format"] = source.metadata.zarr_format
        if like.spec.dtype == spec.dtype:
            options["fill_value"] = source.fill_value
    if options.get("zarr_format") == 2:
        options["attributes"] = {NAMES_KEY: names}
    else:
        options["dimension_names"] = names
    zarr = from_extra("zarr")
    zarr.create_array(zarr.storage.LocalStore(path), shape=spec.shape, dtype=spec.dtype, **options)
    return ZarrArray(path)


def axes_named(names: Any) -> str | None:
    """From names such as z, y and x, if they are all known."""
    letters = {name: letter for letter, name in NAMES.items()}
    axes = [letters.get(str(name).lower()) for name in names or [None]]
    return None if None in axes else "".join(map(str, axes))
