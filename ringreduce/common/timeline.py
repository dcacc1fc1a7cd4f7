"""Recording part of a run."""

from __future__ import annotations

import os

from ringreduce.runtime import current_job


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record this rank's collectives. Rank 0 writes every rank's to its `file_path`, replacing that file.

    Call it on every rank that should be in the trace, rank 0 among them. A recording under way is stopped.
    `mark_cycles` also shows each round of negotiation.
    """
    current_job().timeline.start(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    """Stop recording, if this rank does. When it returns on rank 0, the file is complete."""
    current_job().timeline.stop()
