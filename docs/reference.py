"""Writes reference.md from the code's signatures, docstrings and settings: `make reference`."""

import enum
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringreduce import global_process_set, settings
from ringreduce.collectives.compression import Compressor
from ringreduce.torch.optimizer import Distributed

PAGE = Path(__file__).with_suffix(".md")
MODULES = {
    "ringreduce": "NumPy and CuPy arrays. `ringreduce.torch` has the same [collectives](collectives.md).",
    "ringreduce.elastic": "See [elastic training](elastic.md#state).",
    "ringreduce.data": "Data loaders.",
    "ringreduce.torch": "See [PyTorch](pytorch.md).",
    "ringreduce.torch.elastic": "",
    "ringreduce.tensorflow": "See [TensorFlow and Keras](tensorflow.md).",
    "ringreduce.tensorflow.elastic": "",
    "ringreduce.keras": "Also `ringreduce.tensorflow.keras`.",
    "ringreduce.keras.callbacks": "",
    "ringreduce.keras.elastic": "",
}
INTERNAL = {"ARRAYS", "Collectives", "TENSORS", "commit_if_due", "coordinator", "register", "unregister"}

Seen = set[tuple[str, int]]


def page() -> str:
    seen: Seen = set()
    lines = ["# Reference", "", "`make reference` writes this page from the code. Each name is listed once."]
    lines += ["", "## Settings", "", "Each variable may also start with `HOROVOD_`.", "", settings.table()]
    lines += ["", "## Every front end", "", *entries(exports("ringreduce.common"), seen)]
    for name, remark in MODULES.items():
        lines += ["", f"## `{name}`", *(["", remark] if remark else []), "", *entries(exports(name), seen)]
        if name == "ringreduce.torch":
            lines += entries({"optimizer": Distributed}, seen)
    return "\n".join(lines) + "\n"


def exports(name: str) -> dict[str, Any]:
    module = importlib.import_module(name)
    members = {
        each: getattr(module, each) for each in sorted(getattr(module, "__all__", dir(module)), key=str.lower)
    }
    if hasattr(module, "__path__"):
        return members
    # A plain module also holds what it imports.
    return {key: each for key, each in members.items() if getattr(each, "__module__", "") == name}


def entries(members: dict[str, Any], seen: Seen, indent: str = "") -> Iterator[str]:
    for name, value in members.items():
        identity = name, id(getattr(value, "__func__", value))
        if name.startswith("_") or name in INTERNAL or not is_ours(value) or identity in seen:
            continue
        seen.add(identity)
        is_class = inspect.isclass(value)
        called = inspect.isroutine(value) or (is_class and is_ours(value.__init__))
        words = " ".join((value.__doc__ or "").split()) if called or is_class else ""
        yield f"{indent}- `{name}{arguments(value) if called else ''}`" + (f": {words}" if words else "")
        if is_class and not indent:
            yield from entries(new_members(value), seen, "  ")


def new_members(kind: type) -> dict[str, Any]:
    """Without those that only override a framework's."""
    foreign = {key for base in kind.__mro__ if not is_ours(base) for key in vars(base)}
    return {key: getattr(kind, key) for key in vars(kind) if key not in foreign}


def is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("ringreduce")


def arguments(function: Any) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    plain = [each.replace(annotation=each.empty, default=shown(each.default)) for each in parameters]
    return str(inspect.Signature(plain))


class Text(str):
    __repr__ = str.__str__


def shown(default: Any) -> Any:
    if default is global_process_set:
        return Text("global_process_set")
    if default is Compressor:
        return Text("Compression.none")
    if isinstance(default, enum.Enum):
        return Text(default.name)
    return Text(default.__name__) if callable(default) and default is not inspect.Parameter.empty else default


if __name__ == "__main__":
    PAGE.write_text(page())
