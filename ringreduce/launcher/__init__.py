"""ringrun: starts a job on one host or many, and sees it to its end."""
