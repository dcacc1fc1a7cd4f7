"""Seeded random programs on real ranks: `python -m tests.stress --help`."""
