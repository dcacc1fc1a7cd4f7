"""ringrun with elastic flags: it starts the ranks again, on whichever hosts there are."""
