"""Arrays in files that may be larger than memory, and pyramids of them."""
