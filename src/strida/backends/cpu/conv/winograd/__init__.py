"""3x3 convolution by Winograd's method."""
