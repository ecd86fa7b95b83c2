"""Readers and writers of image files. Each gives or takes a `Description` with its array."""
