"""Convolution and its gradient by the weights."""
