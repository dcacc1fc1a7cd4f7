"""`ringreduce doctor`: what the hosts have, whether every transport works, and what to do where not."""
