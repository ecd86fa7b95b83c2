"""Data types, tensor specs, window geometry, storage, devices and errors."""
