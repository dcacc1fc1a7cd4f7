"""ringreduce beside DDP on a GPU. One card is enough. Run `python -m benchmarks.gpu --help`."""
