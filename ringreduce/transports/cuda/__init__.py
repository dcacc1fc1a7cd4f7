"""The transports for CUDA tensors. CuPy is imported when the first such tensor comes.

None of this has run on a GPU yet: docs/gpus.md says what has been tested, and how.
"""
