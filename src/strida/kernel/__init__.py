"""The kernel language, what is written in it for every device, and the disk cache."""
