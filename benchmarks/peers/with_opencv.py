"""OpenCV's equivalents of pooling an image, each writing into a ready output."""

import cv2
import numpy as np

from benchmarks.arrays import aligned_empty
from benchmarks.timing import Call

cv2.ocl.setUseOpenCL(False)

set_num_threads = cv2.setNumThreads


def dilate(image: np.ndarray, window: int) -> Call:
    out = aligned_empty(image.shape, image.dtype)
    square = cv2.getStructuringElement(cv2.MORPH_RECT, (window, window))
    return lambda: cv2.dilate(image, square, dst=out)


def blur(image: np.ndarray, window: int) -> Call:
    out = aligned_empty(image.shape, image.dtype)
    return lambda: cv2.blur(image, (window, window), dst=out)


def shrink(image: np.ndarray, factor: int) -> Call:
    height, width = image.shape[0] // factor, image.shape[1] // factor
    out = aligned_empty((height, width, *image.shape[2:]), image.dtype)
    return lambda: cv2.resize(image, (width, height), dst=out, interpolation=cv2.INTER_AREA)


def median(image: np.ndarray, window: int) -> Call:
    out = aligned_empty(image.shape, image.dtype)
    return lambda: cv2.medianBlur(image, window, dst=out)
