import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr import codecs

from strida.volumes.formats.zarr.arrays import ZarrArray

PLAIN = [
    {},
    {"compressors": None, "serializer": codecs.BytesCodec(endian="big")},
    {"compressors": codecs.BloscCodec(cname="zstd", shuffle="bitshuffle"), "fill_value": 7},
    {"compressors": codecs.GzipCodec(), "chunk_key_encoding": {"name": "v2"}},
    {"compressors": codecs.ZstdCodec(checksum=True), "dtype": "f4", "fill_value": np.nan},
    {"zarr_format": 2, "order": "F", "dtype": ">u2", "compressors": numcodecs.Blosc()},
    {"zarr_format": 2, "compressors": None, "fill_value": None, "dtype": "bool"},
    {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    {"shards": (4, 6)},
    {"shards": {"shape": (6, 3), "index_location": "start"}, "compressors": None, "fill_value": 3},
]
LEFT_TO_ZARR = [
    {"shards": (4, 6), "filters": [codecs.TransposeCodec(order=(1, 0))]},
    {"filters": [codecs.TransposeCodec(order=(1, 0))]},
    {"zarr_format": 2, "filters": [numcodecs.Delta("u2")]},
]


@pytest.mark.parametrize("options", PLAIN + LEFT_TO_ZARR)
def test_it_reads_what_zarr_wrote_and_writes_what_zarr_reads(options, tmp_path):
    theirs, ours = (
        zarr.create_array(tmp_path / name, shape=(7, 8), chunks=(2, 3), **{"dtype": "u2"} | options)
        for name in "ab"
    )
    theirs[2:] = np.random.default_rng(0).integers(1, 7, (5, 8))
    source, sink = ZarrArray(tmp_path / "a"), ZarrArray(tmp_path / "b", is_draft=True)
    assert (source._encoding is None) == (options in LEFT_TO_ZARR)
    assert_array_equal(source.read(((1, 6), (2, 8))), theirs[1:6, 2:])
    assert_array_equal(source.read(((4, 5), (3, 5))), theirs[4:5, 3:5])
    sink.write(sink.whole, source.read(source.whole))
    assert_array_equal(ours[...], theirs[...])
    assert ours.nchunks_initialized == theirs.nchunks_initialized or ours.fill_value is None
