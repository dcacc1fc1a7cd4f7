"""One trace of all ranks.

On each rank the recorder notes times, and a thread encodes them on rank 0's clock and ships them to rank 0.
"""
