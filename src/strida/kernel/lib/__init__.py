"""Building blocks that are written in the kernel language, for any device."""
