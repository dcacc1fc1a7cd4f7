"""`ringreduce report`: what a timeline says, as text and as a page."""
