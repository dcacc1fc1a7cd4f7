"""--autotune: tries a few values of each setting on the job itself."""
