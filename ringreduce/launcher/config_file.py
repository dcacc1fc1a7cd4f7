"""--config-file: YAML whose keys are ringrun's flags, flat or in horovodrun's sections."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Iterator
from pathlib import Path

import yaml

from ringreduce import settings
from ringreduce.launcher import flags
from ringreduce.launcher.failure import USAGE, LaunchError

# A key in one of these sections means the flag that starts with this prefix.
_SECTIONS = {
    "params": "",
    "library_options": "",
    "autotune": "autotune_",
    "timeline": "timeline_",
    "stall_check": "stall_check_",
    "logging": "log_",
}


class _Mistake(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read(path: str, parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args([])
    try:
        # Nodes, not values: they know their lines, and `host:10` or `0x10` stay the text that was typed.
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
        for name, node in _entries(root, "") if root else ():
            try:
                parser.parse_args(_as_flags(name, node, flags.actions(parser)), options)
            except LaunchError as error:
                raise _Mistake(node, str(error)) from None
    except OSError as error:
        raise LaunchError(f"cannot read the config file {path}: {error.strerror}.", USAGE) from None
    except yaml.YAMLError as error:
        raise LaunchError(f"{path} is not valid YAML: {error}", USAGE) from None
    except _Mistake as mistake:
        raise LaunchError(f"{path}, {mistake}", USAGE) from None
    return options


def _entries(mapping: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node]]:
    if not isinstance(mapping, yaml.MappingNode):
        raise _Mistake(mapping, "expected `key: value` lines.")
    seen = set()
    for key, value in mapping.value:
        name = str(key.value).lstrip("-").replace("-", "_")
        if name in seen:
            raise _Mistake(key, f"{name} is given twice.")
        seen.add(name)
        if name in _SECTIONS and isinstance(value, yaml.MappingNode):
            yield from _entries(value, _SECTIONS[name])
        elif not value.tag.endswith(":null"):
            yield (prefix + name).removesuffix("_enabled"), value


def _as_flags(name: str, node: yaml.Node, known: dict[str, argparse.Action]) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise _Mistake(node, f"{name} is no section. The sections are {', '.join(_SECTIONS)}.")
    values = [item.value for item in items]
    if name == "controller" and ",".join(values).lower() in ("mpi", "gloo", "jsrun"):
        return [f"--{values[0].lower()}"]

    dashed = name.replace("_", "-")
    flag = next((each for each in (f"--{dashed}", f"-{dashed}") if each in known), None)
    if flag is None or flag in ("--config-file", "--help", "--version"):
        close = difflib.get_close_matches(name, [each.lstrip("-").replace("-", "_") for each in known], 1)
        hint = (
            f"Did you mean {close[0]}?"
            if close and close != [name]
            else "Keys are the flags of `ringrun --help`."
        )
        raise _Mistake(node, f"unknown key {name}. {hint}")
    count = known[flag].nargs
    if count == 0:
        try:
            wanted = settings.BOOLEAN.convert(",".join(values))
        except KeyError:
            raise _Mistake(node, f"{name} must be true or false.") from None
        return [flag] if wanted else [f"--no-{dashed}"] if f"--no-{dashed}" in known else []
    if count == 2:
        return [flag, *values]
    if known[flag].dest in ("hosts", "interfaces"):
        values = [",".join(values)]
    elif len(values) != 1 and known[flag].dest != "exports":
        raise _Mistake(node, f"{name} takes one value, not a list.")
    return [f"{flag}={value}" for value in values]
