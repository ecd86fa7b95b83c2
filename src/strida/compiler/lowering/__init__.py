"""Gives each value its place in memory, and each node its kernel launches."""
