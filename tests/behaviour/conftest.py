"""Checks that run inside every rank of a job. tests/test_behaviour.py launches them.

To run some by hand: ringrun -np 3 python -m pytest -x tests/behaviour/check_allreduce.py
"""

import gc
import os

import pytest

import ringreduce as hvd
from tests.behaviour.libraries import LIBRARIES
from tests.behaviour.routes import DEVICE, ROUTES


@pytest.fixture(scope="session", params=ROUTES)
def route(request):
    """Starts the job anew with each transport."""
    gc.freeze()  # Otherwise every full collection goes through all that PyTorch has imported.
    hvd.init()
    settings = ROUTES[request.param](hvd.rank())
    hvd.shutdown()
    os.environ.update(settings)
    hvd.init()
    yield request.param
    hvd.shutdown()
    for name in settings:
        del os.environ[name]


@pytest.fixture(params=LIBRARIES[DEVICE])
def lib(request, route):
    return LIBRARIES[DEVICE][request.param]()
