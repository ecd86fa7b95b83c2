"""Programs, which are plain data, and what runs them.

`program.py` defines the data. `executable.py` gives a program its memory on a device. On the CPU,
`bytecode.py` encodes it for `interpreter.py` and `thread_pool.py`, which are native code that knows
nothing of Python, and `cpython.py` adapts them to this process.
"""
