"""Starts and stops the recordings of one job."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

from ringreduce.coordinator import observer
from ringreduce.settings import Settings
from ringreduce.timeline.encoder import Encoder
from ringreduce.timeline.recorder import Recorder
from ringreduce.timeline.shipping import Collector, Sender, Shipper
from ringreduce.timeline.trace_file import InUse, TraceFile
from ringreduce.transports.cuda.gpu import Gpu
from ringreduce.transports.wire import Wire

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_NO_FILE_YET = ("", "DYNAMIC")  # Horovod needs the second before start_timeline() works.
# Seconds for the last events to reach the file. A rank that has failed must not hold up the job's end.
PATIENCE = 5.0
_PATIENCE_AFTER_FAILURE = 1.0

_log = logging.getLogger(__name__)


class Timeline:
    def __init__(self, comm: Intracomm | None, hostname: str, settings: Settings) -> None:
        """Takes over `comm`."""
        self._comm, self._hostname, self._settings = comm, hostname, settings
        self._rank, self._size = (comm.rank, comm.size) if comm else (0, 1)
        self._owner = os.getpid()
        self._shipper: Shipper | None = None
        self._finalizer: int | None = None

    def follow_settings(self) -> None:
        if self._settings.timeline not in _NO_FILE_YET:
            try:
                self.start(self._settings.timeline, self._settings.timeline_mark_cycles)
            except InUse as error:  # A rank's child process inherits the setting.
                _log.warning(f"{error} This job goes on without a timeline.")

    def start(self, path: str, mark_cycles: bool) -> None:
        if os.getpid() != self._owner:
            return
        self.stop()
        wire = Wire(self._comm) if self._comm and self._size > 1 else None
        parts = Recorder(mark_cycles), Encoder(self._rank, self._size, self._hostname)
        shipper = Sender(*parts, wire) if wire and self._rank else Collector(*parts, wire, TraceFile(path))
        if wire and self._finalizer is None:
            from mpi4py import MPI

            # For a program that finalises MPI itself, which begins by deleting COMM_SELF's attributes.
            self._finalizer = MPI.Comm.Create_keyval(delete_fn=lambda *_: self.stop())
            MPI.COMM_SELF.Set_attr(self._finalizer, True)
        shipper.start()
        self._shipper = shipper

    def stop(self, abandon: bool = False) -> None:
        shipper, self._shipper = self._shipper, None
        if shipper is not None and os.getpid() == self._owner:
            shipper.stop(_PATIENCE_AFTER_FAILURE if abandon else PATIENCE)

    def close(self, abandon: bool) -> None:
        self.stop(abandon)
        if not self._comm or not Wire.usable():
            return
        if self._finalizer is None:
            self._comm.Free()
        else:  # The communicator stays: a question that nobody took must not reach its successor.
            from mpi4py import MPI

            MPI.COMM_SELF.Delete_attr(self._finalizer)
            MPI.Comm.Free_keyval(self._finalizer)


def _forget() -> None:
    observer.current = Gpu.listener = None


os.register_at_fork(after_in_child=_forget)
