"""The mathematics of windows in the kernel language, apart from any device or loop order."""
