"""Median and mode pooling, which sort each window."""
