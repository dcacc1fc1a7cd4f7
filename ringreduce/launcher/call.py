"""The rank of a job made by ringreduce.run: it calls the function and leaves the outcome for its agent."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle


def main() -> None:
    call = Path(os.environ.pop("RINGRUN_CALL"))
    outcome = call.with_suffix(f".{os.environ['RINGREDUCE_RANK']}")
    try:
        with call.open("rb") as file:
            sys.path[:] = dict.fromkeys([*pickle.load(file), *sys.path])  # To import what the caller could.
            function, args, kwargs = pickle.load(file)
        outcome.write_bytes(cloudpickle.dumps((function(*args, **kwargs), None)))
    except Exception:
        outcome.write_bytes(pickle.dumps((None, traceback.format_exc())))
        raise


if __name__ == "__main__":
    main()
