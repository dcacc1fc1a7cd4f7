"""Agreeing on what is ready, and running it."""
