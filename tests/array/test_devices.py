import pytest

import strida as sd


def test_the_processor_is_always_there():
    assert sd.device("cpu") is sd.devices()[0]


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(sd.DeviceError, match=r"no device is named 'tpu:0'.*cpu"):
        sd.device("tpu:0")
