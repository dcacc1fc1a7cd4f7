"""Each `horovod.X` is the very module `ringreduce.X`, so that a process has one job under both names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


def _ours(name: str) -> str:
    return "ringreduce" + name.removeprefix("horovod")


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.startswith("horovod.") and importlib.util.find_spec(_ours(name)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ours(module.__name__))


sys.meta_path.insert(0, _Alias())
sys.modules["horovod"] = importlib.import_module("ringreduce")
