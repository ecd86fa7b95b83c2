import sys

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd
from tests.support.faults import cut
from tests.support.images import levels_in

X = np.random.default_rng(0).integers(-500, 3000, (11, 9, 7), np.int16)
OBLIQUE = np.array([[0, -1.6, 1.2, 90], [0.5, 0, 0, -126], [0, 1.2, 1.6, -72], [0, 0, 0, 1]])
UPRIGHT = np.array([[0.5, 0, 0, 3], [0, 1, 0, 4], [0, 0, 2, 5], [0, 0, 0, 1]])


def write(name, x=X, affine=OBLIQUE, kind=nibabel.Nifti1Image, **fields):
    image = kind(x, affine)
    image.header.set_xyzt_units("mm", "sec")
    image.set_qform(UPRIGHT, 1)
    for key, value in fields.items():
        image.header[key] = value
    nibabel.save(image, name)


@pytest.mark.parametrize(
    ("command", "strides", "first"),
    [
        ("downsample --factors x=2,y=3,z=1", (2, 3, 1), (0.5, 1, 0)),
        (
            "pool --op avg --window 3,2,4 --stride 2,1,3 --padding 1,0,2:0",
            (2, 1, 3),
            (0, 0.5, -0.5),
        ),
        ("pool --op adaptive-avg --output-size 2,3,7", (5.5, 3, 1), (2.25, 1, 0)),
    ],
)
@pytest.mark.parametrize("name", ["x.nii", "X.NII.GZ", "x.img"])
def test_each_voxel_lies_at_its_windows_centre(strida, command, strides, first, name):
    write(name, descrip="T1 scan")
    strida.succeeds(f"{command} {name} -o y.nii.gz")
    result, place = nibabel.load("y.nii.gz"), np.array([1, 2, 1])
    for ours, theirs in [(result.get_sform(), OBLIQUE), (result.get_qform(), UPRIGHT)]:
        assert_allclose(ours @ [*place, 1], theirs @ [*(first + place * strides), 1], atol=1e-4)
    assert (result.header["descrip"], result.header["qform_code"]) == (b"T1 scan", 1)
    assert result.header.get_xyzt_units() == ("mm", "sec")


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_time_is_kept_and_scaled_values_stay_true(strida, kind):
    series = np.stack([X, X[::-1]], axis=-1)
    write("x.nii", series, kind=kind, scl_slope=0.5, scl_inter=-100)
    half = np.asarray(sd.downsample(series, (2, 2, 2, 1)))
    strida.succeeds("downsample x.nii -o y.nii")
    result = nibabel.load("y.nii")
    assert type(result) is kind and result.get_data_dtype() == np.int16
    assert_array_equal(result.get_fdata(), half * 0.5 - 100)
    strida.succeeds_or_notes("downsample x.nii -o y.npy")
    assert_allclose(np.load("y.npy"), half * 0.5 - 100, atol=0.26)


def test_the_maximum_under_a_negative_slope(strida):
    write("x.nii", scl_slope=-1, scl_inter=0)
    strida.succeeds("downsample x.nii -o y.nii --method max")
    assert_array_equal(nibabel.load("y.nii").get_fdata(), sd.downsample(-X, (2, 2, 2), "max"))


def test_an_atlas_gets_modes(strida):
    write("x.nii", X % 3, intent_code=1002)
    strida.succeeds("downsample x.nii -o y.nii")
    assert_array_equal(nibabel.load("y.nii").dataobj, sd.downsample(X % 3, (2, 2, 2), "mode"))


def test_colours_are_not_blended(strida):
    colours = np.stack([X, X // 2, X // 3], axis=-1).astype("u1")
    write("x.nii", colours.view([(name, "u1") for name in "RGB"])[..., 0])
    strida.succeeds("downsample x.nii -o y.nii")
    assert_array_equal(
        nibabel.load("y.nii").dataobj[...]["G"], sd.downsample(colours[..., 1], (2, 2, 2))
    )


def test_to_and_from_other_formats(strida):
    write("x.nii", affine=UPRIGHT)
    assert "coordinate system" in strida.succeeds_or_notes("pyramid x.nii -o y.ome.zarr --levels 1")
    data, scale, shift = levels_in("y.ome.zarr")[1]
    assert_array_equal(data.T, sd.downsample(X, (2, 2, 2)))
    assert (scale, shift) == ([4, 2, 1], [6, 4.5, 3.25])
    strida.succeeds("downsample y.ome.zarr -o y.ome.tif --factors 1")
    assert_array_equal(tifffile.imread("y.ome.tif"), X.T)
    strida.succeeds("downsample y.ome.tif -o y.nii --factors 1")
    result = nibabel.load("y.nii")
    assert_array_equal(result.dataobj, X)
    assert_allclose(result.affine, UPRIGHT)
    assert result.header.get_xyzt_units()[0] == "mm"


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz"])
def test_a_cut_file_is_refused(strida, name):
    write(name), write("y.nii"), cut(name)
    message = strida.fails(f"downsample {name} -o y.nii")
    assert f"cannot read {name}" in message and ("cut short" in message or "incomplete" in message)


def test_the_error_names_the_extra(strida, monkeypatch):
    write("x.nii")
    monkeypatch.setitem(sys.modules, "nibabel", None)
    assert "pip install 'strida[formats]'" in strida.fails("downsample x.nii -o y.npy")


def test_a_time_step_without_a_unit_grows_too(strida):
    nibabel.save(nibabel.Nifti1Image(np.stack([X] * 4, axis=-1), UPRIGHT), "x.nii")
    strida.succeeds("downsample x.nii -o y.nii --factors t=2")
    assert nibabel.load("y.nii").header.get_zooms() == (0.5, 1, 2, 2)
