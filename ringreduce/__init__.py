"""Data-parallel training. This module's collectives take NumPy and CuPy arrays.

Its names are loaded on first use: ringrun has no need of NumPy, and a rank none of the launcher.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from ringreduce.version import __version__ as __version__

if TYPE_CHECKING:
    from ringreduce.arrays import *  # noqa: F403
    from ringreduce.launcher.function import run as run
else:

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        if name == "elastic":
            return importlib.import_module(".elastic", __name__)
        if not name.startswith("_") and not importlib.util.find_spec(f"{__name__}.{name}"):
            home = importlib.import_module(".launcher.function" if name == "run" else ".arrays", __name__)
            if hasattr(home, name):
                return globals().setdefault(name, getattr(home, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [
            "run",
            *(name for name in vars(importlib.import_module(".arrays", __name__)) if name[0] != "_"),
        ]
