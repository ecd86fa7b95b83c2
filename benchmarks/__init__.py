"""strida's pooling beside other libraries. Run `python -m benchmarks --help`."""
