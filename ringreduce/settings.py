"""Every setting, declared once. ringrun's flags and the table in the manual derive from these lines."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

PREFIXES = ("RINGREDUCE_", "HOROVOD_")  # The first one that is set wins.
MIB = 1 << 20

T = TypeVar("T")


@dataclass(frozen=True)
class Kind:
    """A range of values: `convert` raises one of the errors that `parse` catches if text is not `allowed`."""

    allowed: str
    convert: Callable[[str], Any]

    def parse(self, name: str, text: str) -> Any:
        try:
            return self.convert(text.strip())
        except (KeyError, OverflowError, ValueError):
            raise ValueError(f"{name} is {text!r}, but must be {self.allowed}.") from None


def _checked(value: T, ok: bool) -> T:
    if not ok:
        raise ValueError(value)
    return value


def choice(*names: str) -> Kind:
    by_spelling = {name.lower(): name for name in names}
    return Kind(f"one of {', '.join(names)}", lambda text: by_spelling[text.lower().replace("-", "_")])


def integer(least: int, most: float = math.inf) -> Kind:
    limits = f"{least} or more" if most == math.inf else f"{least} to {most}"
    return Kind(f"a whole number, {limits}", lambda text: _checked(int(text), least <= int(text) <= most))


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+)\s*(?:([KMG])(?:iB)?|B)?", text, re.IGNORECASE)
    if not match:
        raise ValueError(text)
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def size_or_auto(least: int, most_mib: int) -> Kind:
    def convert(text: str) -> int:
        size = _bytes(text)
        return _checked(size, size == 0 or least <= size <= most_mib * MIB)

    return Kind(f"0 (automatic), or a size from {least} bytes to {most_mib}MiB", convert)


def _mebibytes(text: str) -> int:
    return int(_checked(float(text), 0 <= float(text) < math.inf) * MIB)


def _seconds(text: str) -> float:
    # Timers overflow on much more than this, which is 31 years.
    return min(_checked(float(text), 0 <= float(text) < math.inf), 1e9)


_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

BOOLEAN = Kind("0 or 1", lambda text: _TRUTH[text.lower()])
SIZE = Kind("a size in bytes, such as 0, 65536 or 64MiB", _bytes)
MEBIBYTES = Kind("a number of MiB, 0 or more", _mebibytes)
SECONDS = Kind("a number of seconds above 0", lambda text: _checked(_seconds(text), float(text) > 0))
SECONDS_OR_NEVER = Kind("a number of seconds, or 0 for never", _seconds)
TEXT = Kind("any text", str)


@dataclass(frozen=True)
class Declaration:
    kind: Kind
    help: str
    flag: str | None = None
    other_flags: tuple[str, ...] = ()  # Horovod's, where its name does not fit.
    flag_kind: Kind | None = None  # Where the flag's unit is not the variable's.
    switches: Mapping[str, object] = field(default_factory=dict)  # Flags without a value, and what they set.
    aliases: Mapping[str, Kind] = field(default_factory=dict)  # Other variables that set it, without prefix.
    agreed: bool = False  # It must be equal on all ranks.


def _setting(default: T, kind: Kind, help: str, **details: Any) -> T:
    return field(default=default, metadata={"declaration": Declaration(kind, help, **details)})


@dataclass(frozen=True)
class Settings:
    transport: str = _setting(
        "auto",
        choice("auto", "shared_memory", "ring", "hierarchical"),
        "How CPU tensors travel",
        flag="--transport",
        agreed=True,
    )
    gpu_transport: str = _setting(
        "auto",
        choice("auto", "nccl", "hierarchical", "staged"),
        "How GPU tensors travel",
        flag="--gpu-transport",
        switches={"--hierarchical-allreduce": "hierarchical", "--no-hierarchical-allreduce": "nccl"},
        aliases={
            "HIERARCHICAL_ALLREDUCE": Kind(
                BOOLEAN.allowed, lambda text: "hierarchical" if BOOLEAN.convert(text) else "nccl"
            )
        },
        agreed=True,
    )
    fusion_threshold: int = _setting(
        128 * MIB,
        SIZE,
        "The most that is fused into one transfer; 0 turns fusion off",
        flag="--fusion-threshold-mb",
        flag_kind=MEBIBYTES,
        agreed=True,
    )
    cache_capacity: int = _setting(
        4096,
        integer(0),
        "Requests that negotiation remembers; 0 turns the cache off",
        flag="--cache-capacity",
        agreed=True,
    )
    slot_bytes: int = _setting(
        0, size_or_auto(64, 64), "Each rank's slot in shared memory", flag="--slot-bytes", agreed=True
    )
    segment_bytes: int = _setting(
        0, size_or_auto(16, 64), "One message of the ring", flag="--segment-bytes", agreed=True
    )
    bucket_bytes: int = _setting(
        0, SIZE, "One bucket of an optimizer's gradients; 0 is automatic", flag="--bucket-bytes", agreed=True
    )
    autotune: bool = _setting(
        False,
        BOOLEAN,
        "Measure the transport and the three sizes on this job, unless they are set",
        switches={"--autotune": True, "--no-autotune": False},
        agreed=True,
    )
    autotune_log: str = _setting(
        "", TEXT, "The CSV file that each measurement is added to", flag="--autotune-log-file"
    )
    autotune_warmup_samples: int = _setting(
        3,
        integer(0),
        "Samples that do not count, at the start",
        flag="--autotune-warmup-samples",
        agreed=True,
    )
    autotune_steps_per_sample: int = _setting(
        10, integer(1), "Transfers or steps in one sample", flag="--autotune-steps-per-sample", agreed=True
    )
    autotune_samples: int = _setting(
        20,
        integer(1),
        "Samples for each setting, shared among its candidates, which get at least 4 each",
        flag="--autotune-samples",
        other_flags=("--autotune-bayes-opt-max-samples",),
        aliases={"AUTOTUNE_BAYES_OPT_MAX_SAMPLES": integer(1)},
        agreed=True,
    )
    stall_check_disable: bool = _setting(
        False,
        BOOLEAN,
        "Neither report nor end a job in which a live rank does not come",
        switches={"--no-stall-check": True, "--stall-check": False},
        agreed=True,
    )
    stall_check_time_seconds: float = _setting(
        30.0,
        SECONDS,
        "How long a rank may keep others waiting before that is reported",
        flag="--stall-check-warning-time-seconds",
        agreed=True,
    )
    stall_shutdown_time_seconds: float = _setting(
        1800.0,
        SECONDS_OR_NEVER,
        "How long before the job is ended for it",
        flag="--stall-check-shutdown-time-seconds",
        agreed=True,
    )
    silence_seconds: float = _setting(
        60.0,
        SECONDS_OR_NEVER,
        "How long a rank may be frozen or unreachable before the job is ended",
        flag="--silence-seconds",
        agreed=True,
    )
    timeline: str = _setting(
        "", TEXT, "The file for a trace of all ranks", flag="--timeline-filename", agreed=True
    )
    timeline_mark_cycles: bool = _setting(
        False,
        BOOLEAN,
        "Show every round of negotiation in the trace, also those that match nothing",
        switches={"--timeline-mark-cycles": True, "--no-timeline-mark-cycles": False},
    )
    check_replicas: bool = _setting(
        True, BOOLEAN, "Check now and then that the ranks' models and hyper-parameters are alike", agreed=True
    )
    host_id: str = _setting("", TEXT, "Ranks with different values count as being on different hosts")
    start_timeout: float = _setting(
        25.0, SECONDS, "How long hosts and the network get to answer at the start", flag="--start-timeout"
    )
    elastic_timeout: float = _setting(
        600.0, SECONDS, "How long an elastic job waits for enough hosts", flag="--elastic-timeout"
    )
    log_level: str = _setting(
        "WARNING",
        choice("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"),
        "The least severe message that is logged",
        flag="--log-level",
    )
    log_hide_time: bool = _setting(
        False,
        BOOLEAN,
        "Leave the time out of log lines",
        switches={
            "--log-hide-timestamp": True,
            "--log-without-timestamp": True,
            "--no-log-hide-timestamp": False,
            "--log-with-timestamp": False,
        },
    )

    def agreed(self) -> dict[str, object]:
        """The settings that must be equal on all ranks, by variable name."""
        return {variable(name): getattr(self, name) for name, about in DECLARATIONS.items() if about.agreed}


DECLARATIONS: dict[str, Declaration] = {each.name: each.metadata["declaration"] for each in fields(Settings)}


def variable(name: str) -> str:
    return PREFIXES[0] + name.upper()


def spell(value: object) -> str:
    """A name or a size, as a user would give it."""
    for unit, size in (("GiB", 1 << 30), ("MiB", MIB), ("KiB", 1 << 10)):
        if isinstance(value, int) and value and value % size == 0:
            return f"{value // size}{unit}"
    return str(value)


def load(environ: Mapping[str, str] = os.environ) -> Settings:
    """Read the settings from the environment, where an empty variable counts as unset."""
    values = {}
    for name, about in DECLARATIONS.items():
        spellings = {name.upper(): about.kind, **about.aliases}
        candidates = ((prefix + suffix, kind) for prefix in PREFIXES for suffix, kind in spellings.items())
        for spelling, kind in candidates:
            if environ.get(spelling, "").strip():
                values[name] = kind.parse(spelling, environ[spelling])
                break
    return Settings(**values)


def table() -> str:
    """The settings in Markdown, for docs/reference.md."""
    rows = ["| Variable | Flags | Default | Values | Meaning |", "|---|---|---|---|---|"]
    for name, about in DECLARATIONS.items():
        flags = " ".join(f"`{flag}`" for flag in (about.flag, *about.other_flags, *about.switches) if flag)
        default = getattr(Settings, name)
        if about.kind is SIZE and default:
            default = spell(default)
        meaning = about.help + (". Equal on all ranks" if about.agreed else "")
        rows.append(f"| `{variable(name)}` | {flags} | {default} | {about.kind.allowed} | {meaning} |")
    return "\n".join(rows)
