"""Tokenbus and its peers, side by side on the same data. See `python -m benchmarks --help`."""
