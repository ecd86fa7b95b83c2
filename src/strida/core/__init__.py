"""Data types, tensor specs, window geometry, devices and errors."""
