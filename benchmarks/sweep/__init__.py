"""The wide sweep. Run `python -m benchmarks.sweep --help`."""
