"""Starts and ends NCCL communicators. Both calls can wait for peers forever, so they get a deadline."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from ringreduce.errors import RingreduceError
from ringreduce.transports.cuda.gpu import Gpu
from ringreduce.transports.cuda.libraries import is_pending, load_nccl

T = TypeVar("T")

START_SECONDS = 120.0
_END_SECONDS = 5.0
_POLL_SECONDS = 0.001


def allow_shared_gpu(job_rank: int, one_host: bool) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for separate hosts and uses its network."""
    os.environ.setdefault("NCCL_HOSTID", f"ringreduce-rank-{job_rank}")
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def start(gpu: Gpu, unique_id: bytes, rank: int, size: int, seconds: float) -> Any:
    try:
        return _within(seconds, gpu, lambda: load_nccl().NcclCommunicator(size, unique_id, rank))
    except futures.TimeoutError:
        cause = f"NCCL did not start within {seconds:g} s"
    except RuntimeError as error:
        cause = f"NCCL did not start ({error})"
    raise RingreduceError(
        f"{cause}. NCCL_DEBUG=INFO shows why, NCCL_SOCKET_IFNAME names the network that joins the hosts, "
        "and RINGREDUCE_GPU_TRANSPORT=staged does without NCCL."
    )


def end(gpu: Gpu, communicator: Any) -> None:
    """Peers need what this rank has queued, and abort() would also drop what is still being sent."""
    with contextlib.suppress(RuntimeError), gpu.current():  # After a failure there is nothing to finish.
        finished = gpu.mark(gpu.stream)
        while is_pending(finished.event):  # Nothing releases a stream that waits for a lost peer's event.
            gpu.watch.check()
            time.sleep(_POLL_SECONDS)
    if gpu.watch.release(communicator):
        with contextlib.suppress(RuntimeError, futures.TimeoutError):
            _within(_END_SECONDS, gpu, communicator.destroy)


def _within(seconds: float, gpu: Gpu, call: Callable[[], T]) -> T:
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            with gpu.current():
                outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="ringreduce NCCL", daemon=True).start()
    return outcome.result(seconds)
