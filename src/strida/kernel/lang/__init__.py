"""The kernel language: Python that builds a tree of typed statements."""
