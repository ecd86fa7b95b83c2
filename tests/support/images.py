"""Small OME-Zarr images of one level, and a reader of any image."""

from pathlib import Path

import zarr

from strida.volumes import resampling, views
from strida.volumes.formats import inputs, outputs

SCALE, SHIFT = [1, 2.0, 0.5, 0.25], [0, 10, -3, 7]


def write_image(path, x, version, name="0", **more):
    group = zarr.open_group(path, mode="a", zarr_format=2 if version == "0.4" else 3)
    names, options = "czyx"[-x.ndim :], {"chunks": (1, 4, 8, 8)[-x.ndim :]}
    if version == "0.4":
        options |= {
            "compressors": {"id": "zlib", "level": 2},
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
        }
    else:
        options |= {"dimension_names": list(names), "shards": (1, 4, 16, 16)[-x.ndim :]}
    group.create_array(name, data=x, **options)
    axes = [{"name": n, "type": "channel" if n == "c" else "space"} for n in names]
    transforms = [
        {"type": kind, kind: values[-x.ndim :]}
        for kind, values in (("scale", SCALE), ("translation", SHIFT))
    ]
    multiscale = {
        "axes": axes,
        "datasets": [{"path": name, "coordinateTransformations": transforms}],
    }
    if version == "0.4":
        group.attrs.update({"multiscales": [multiscale | {"version": version}], **more})
    else:
        group.attrs["ome"] = {"version": version, "multiscales": [multiscale], **more}
    group.attrs["notes"] = "kept é"


def read_image(path):
    """As the commands see it: upright, in grey or RGB, with its samples last."""
    with inputs.reading(Path(path), Path(path).parent) as store:
        if store.is_picture:
            store = views.rearranged(store, store.description.order_by("YXS"))
        store = resampling.prepared(store, "avg", outputs.NPY)
        return store.read(store.whole)


# Options of `pool` on two axes. For each axis they give the stride, and the first window's centre.
WINDOWS = {
    "pool --op avg --window 2": ((2, 0.5), (2, 0.5)),
    "pool --op avg --window 3,2 --ceil-mode": ((3, 1), (2, 0.5)),
    "pool --op avg --window 3,5 --stride 2,3 --padding 1,2:0": ((2, 0), (3, 0)),
    "pool --op avg --window 2 --stride 1,3 --dilation 3,1 --padding 0,1": ((1, 1.5), (3, -0.5)),
    "downsample --factors y=3,x=4": ((3, 1), (4, 1.5)),
}


def levels_in(path):
    """The first multiscale of an image as the ome-zarr package reads it: data, scale and shift."""
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader

    node = next(node for node in Reader(parse_url(str(path)))() if node.data)
    transforms = node.metadata["coordinateTransformations"]
    return [
        (level.compute(), scale["scale"], shift["translation"])
        for level, (scale, shift) in zip(node.data, transforms, strict=True)
    ]


def ome_of(path):
    attributes = zarr.open_group(path, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)
