"""The gradient of convolution by its weights. A layer's arrays are x, dw and dy."""
