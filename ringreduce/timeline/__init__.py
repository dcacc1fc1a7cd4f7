"""One trace of all ranks."""
