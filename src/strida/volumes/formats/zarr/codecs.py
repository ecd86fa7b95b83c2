"""Encodes and decodes Zarr chunks in the caller's thread, and knows which codecs lose nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from strida.core.dtypes import Array, DType
from strida.volumes.formats.zarr.framing import SHARDING, Codec, Content, decompress
from strida.volumes.stores import Order, from_extra

SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # In the order of Blosc's numbers for them.
DIRECT = ("blosc", "crc32c", "gzip", "zstd")  # Zarr 3's codecs that numcodecs has too.
LOSSLESS = {
    "adler32", "bitshuffle", "blosc", "blosc2", "brotli", "bytes", "bz2", "crc32", "crc32c",
    "deflate", "fletcher32", "gzip", "jenkins_lookup3", "lz4", "lz4f", "lzf", "lzma", "lzw",
    "packbits", "pcodec", "png", "shuffle", "snappy", "transpose", "zlib", "zlibng", "zstd",
}  # fmt: skip
# For new arrays. With its bits shuffled, an image shrinks more than under zstd alone, and sooner.
BLOSC = {"cname": "zstd", "clevel": 1, "shuffle": "bitshuffle", "blocksize": 2**18}


class Encoding(NamedTuple):
    dtype: DType
    order: Order
    compressors: tuple[Codec, ...]

    def decode(self, content: Content, nbytes: int) -> Content:
        """The bytes of a chunk, which must be so many."""
        for compressor in reversed(self.compressors or [None]):
            content = decompress(content, compressor)
        if len(content) != nbytes:
            raise ValueError(f"it holds {len(content)} bytes in place of {nbytes}")
        return content

    def encode(self, chunk: Array) -> bytes:
        """The chunk is dense, in this encoding's type and order."""
        data: Any = chunk if self.compressors else chunk.tobytes(self.order)
        for compressor in self.compressors:
            data = compressor.encode(data)
        return bytes(data)


def direct_encoding(metadata: Any) -> Encoding | None:
    """That of the chunks, within their shards if they have any. None if it is left to zarr."""
    dtype = metadata.dtype.to_native_dtype()
    if metadata.zarr_format == 2:
        compressors = tuple(filter(None, [metadata.compressor]))
        return None if metadata.filters else Encoding(dtype, metadata.order, compressors)
    codecs = [codec.to_dict() for codec in metadata.codecs]
    if [codec["name"] for codec in codecs] == [SHARDING]:
        options = codecs[0]["configuration"]
        if [codec["name"] for codec in options["index_codecs"]][1:] not in ([], ["crc32c"]):
            return None
        codecs = options["codecs"]
    return _of_codecs(codecs, dtype)


def _of_codecs(codecs: Sequence[Mapping[str, Any]], dtype: DType) -> Encoding | None:
    first, *others = codecs
    if first["name"] != "bytes" or any(codec["name"] not in DIRECT for codec in others):
        return None
    dtype = dtype.newbyteorder(first.get("configuration", {}).get("endian", "="))
    return Encoding(dtype, "C", tuple(numcodec(x["name"], x.get("configuration")) for x in others))


def numcodec(name: str, options: Mapping[str, Any] | None = None) -> Codec:
    settings = {"id": name, **(options or {})}
    if "shuffle" in settings:
        settings["shuffle"] = SHUFFLES.index(settings["shuffle"])
    codec: Codec = from_extra("numcodecs").get_codec(settings)
    return codec


def default_compressor(zarr_format: int) -> object:
    is_old = zarr_format == 2
    return numcodec("blosc", BLOSC) if is_old else from_extra("zarr").codecs.BloscCodec(**BLOSC)


def is_lossless(metadata: Mapping[str, Any], dtype: DType) -> bool:
    """A codec that is not known to be lossless is taken for lossy."""
    exact = LOSSLESS | ({"delta"} if dtype.kind in "iu" else set())
    prefixes = ("numcodecs.", "imagecodecs_")
    return all(
        x.removeprefix(prefixes[0]).removeprefix(prefixes[1]) in exact for x in _names(metadata)
    )


def _names(metadata: Mapping[str, Any]) -> Iterator[str]:
    for codec in filter(None, [*(metadata.get("filters") or ()), metadata.get("compressor")]):
        yield (
            "astype"
            if codec.get("astype", codec.get("dtype")) != codec.get("dtype")
            else codec["id"]
        )
    for codec in metadata.get("codecs", ()):
        yield from _names(codec["configuration"]) if codec["name"] == SHARDING else [codec["name"]]
