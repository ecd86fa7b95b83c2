"""Tracing, and all that is built on it: graphs, programs, jit, gradients and control flow."""
