"""Installs the package in each way that a user can, and trains with it: `make test-install`."""
