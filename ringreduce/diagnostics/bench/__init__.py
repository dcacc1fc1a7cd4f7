"""`ringreduce bench`: how fast and how right the collectives are on these hosts."""
