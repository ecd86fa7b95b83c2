"""An OME-TIFF as a pyramid of four levels, by a peer, with its quickest means of blocks."""

import json
import sys

CHUNKS, FACTORS = (64, 256, 256), [dict.fromkeys("zyx", 2**n) for n in (1, 2, 3)]


def lazily(source: str):
    import dask.array as da
    import tifffile
    import zarr

    return da.from_zarr(zarr.open(tifffile.imread(source, aszarr=True), mode="r"))


def ome_zarr(source: str, output: str) -> None:
    from ome_zarr.scale import Methods
    from ome_zarr.writer import write_image

    image = lazily(source).rechunk(CHUNKS)
    write_image(image, output, FACTORS, method=Methods.LOCAL_MEAN, axes="zyx")


def ngff_zarr(source: str, output: str) -> None:
    import ngff_zarr as ngff

    image = ngff.to_ngff_image(lazily(source), dims="zyx")
    levels = ngff.to_multiscales(image, FACTORS, ngff.Methods.DASK_BIN_SHRINK, CHUNKS, cache=False)
    ngff.to_ngff_zarr(output, levels, version="0.5")


if __name__ == "__main__":
    {"ome-zarr-py": ome_zarr, "ngff-zarr": ngff_zarr}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({}))
