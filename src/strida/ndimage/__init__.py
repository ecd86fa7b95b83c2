"""The filters of `scipy.ndimage`, with its signatures and its results."""

# ruff: noqa: F403

from strida.ndimage.binary import *
from strida.ndimage.grey import *
from strida.ndimage.linear import *
from strida.ndimage.order import *
