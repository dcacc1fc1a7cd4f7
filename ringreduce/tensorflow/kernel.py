"""What happens when an op runs: it becomes a request, and the request's outcome becomes the op's."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce import runtime
from ringreduce.collectives import control
from ringreduce.collectives.allgather import Allgather
from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.alltoall import Alltoall
from ringreduce.collectives.broadcast import Broadcast
from ringreduce.collectives.operands import TensorRequest
from ringreduce.collectives.reducescatter import Reducescatter
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.signature import Signature
from ringreduce.errors import MismatchError, RingreduceError
from ringreduce.tensorflow import replicas
from ringreduce.tensorflow._kernels import Call
from ringreduce.tensorflow.buffers import Buffers
from ringreduce.tensorflow.spec import Spec, process_set_of

_REQUESTS: dict[str, type[TensorRequest]] = {
    kind.collective: kind for kind in (Allreduce, Allgather, Alltoall, Broadcast, Reducescatter)
}

_MOST_KNOWN = 4096

# Of the allreduces that have run, by their spec and their inputs' layout.
_known: dict[tuple[str, bytes, bool], Signature] = {}

# What a signal handler raised while an op waited, by thread.
interruptions: dict[int, BaseException] = {}


class _KnownAllreduce(Allreduce):
    """A graph runs the same ones on every step, and only their addresses change."""

    def __init__(self, signature: Signature, call: Call) -> None:
        self.signature, self.sources, self.targets = signature, call.sources, call.targets


def serve(call: Call) -> None:
    """Runs in whichever thread runs the op."""
    try:
        spec = Spec.decode(text := call.spec)
        if spec.kind in _REQUESTS:
            _start(call, spec, text)
        else:
            buffers = Buffers(call)
            buffers.write(0, np.array(_NUMBERS[spec.kind](spec, buffers), np.int32))
            call.finish(tf.errors.OK, "")
    except Exception as error:
        _fail(call, error)


def _start(call: Call, spec: Spec, text: str) -> None:
    coordinator = process_set_of(spec.process_set).coordinator()
    if coordinator.is_driven_by_this_thread():  # Once submitted, it could neither end nor be dropped.
        raise RingreduceError(
            f"{spec.kind} on rank {coordinator.group.job_rank} was called from a signal handler during "
            "another collective. Let the handler set a flag for the main loop."
        )
    request: TensorRequest
    if signature := _known.get(key := (text, call.layout, call.compiled)):
        buffers, request = None, _KnownAllreduce(signature, call)
    else:
        buffers = Buffers(call)
        request = _request(spec, buffers, coordinator)
        if spec.kind == "allreduce":
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            _known[key] = request.signature

    # Where ops run in any order, one that held a thread might starve the one that its peers wait for.
    # Otherwise waiting here is fastest, unless there is a network to wait for and other work to do.
    remote = spec.overlap and len(runtime.current_job().topology.hosts) > 1
    in_background = not call.compiled and (remote or not spec.ordered)
    _caller_at(spec.file, spec.line)(coordinator.submit, request, _name(call, spec), in_background)
    if in_background:
        request.when_done(functools.partial(_conclude, call, buffers, request, coordinator))
    elif interruption := _wait(request, coordinator):
        coordinator.release_name(request)
        interruptions[threading.get_ident()] = interruption
        call.finish(tf.errors.CANCELLED, f"{request.label} was interrupted by {interruption!r}.")
    else:
        _conclude(call, buffers, request, coordinator)


def _request(spec: Spec, buffers: Buffers, coordinator: Coordinator) -> TensorRequest:
    operands, how = buffers.operands, spec.how
    if spec.kind == "alltoall":
        operands, how = operands[:1], (buffers.read(1) if operands[1:] else None,)
    try:
        return _REQUESTS[spec.kind](buffers, coordinator.group, operands, *how)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{spec.kind} on rank {coordinator.group.job_rank}: {error}") from None


def _name(call: Call, spec: Spec) -> str | None:
    if spec.ordered:
        return spec.name
    name = os.path.basename(call.node) if spec.ignore_name_scope else call.node
    return f"{name} in iteration {call.iteration}" if call.iteration > 0 else name


@functools.lru_cache(maxsize=1024)
def _caller_at(file: str, line: int) -> Callable[..., Any]:
    """Calls a function from a frame that bears the line where the op was traced, for messages to name."""
    code = (lambda function, *arguments: function(*arguments)).__code__
    return FunctionType(code.replace(co_filename=file, co_firstlineno=line) if file else code, {})


def _wait(request: TensorRequest, coordinator: Coordinator) -> BaseException | None:
    """Not even Ctrl-C ends it, because the op's memory is freed when the op ends."""
    interruption = None
    while not request.done:
        try:
            coordinator.wait(request)
        except BaseException as error:
            if error is not request.error:
                interruption = error
    return interruption


def _conclude(call: Call, buffers: Buffers | None, request: TensorRequest, coordinator: Coordinator) -> None:
    coordinator.release_name(request)
    try:
        if request.error is not None:
            raise request.error
        if buffers is not None:
            _complete_results(call, buffers, request, coordinator)
        call.finish(tf.errors.OK, "")
    except Exception as error:
        _fail(call, error)


def _complete_results(call: Call, buffers: Buffers, request: TensorRequest, coordinator: Coordinator) -> None:
    """For the ops whose results' shapes depend on the other ranks."""
    uneven = isinstance(request, Allgather) and any(len(set(rows)) > 1 for rows in request.rows)
    if buffers.misfits or (call.compiled and uneven):
        raise ValueError(
            f"{request.label} on rank {coordinator.group.job_rank}: XLA fixes shapes when it compiles, "
            "so every rank must give as many rows as the others, and get back from alltoall as many as "
            "it gives. Pad to one shape, or make this call outside jit_compile=True."
        )
    if isinstance(request, Allgather):
        rank = coordinator.group.rank
        bounds = [(sum(rows[:rank]), sum(rows[: rank + 1])) for rows in request.rows]
        buffers.write(len(bounds), np.array(bounds, np.int64))
    elif isinstance(request, Alltoall):
        buffers.write(1, request.result[1])


def _fail(call: Call, error: Exception) -> None:
    """With the codes that Horovod's ops have."""
    if isinstance(error, MismatchError):
        call.finish(tf.errors.FAILED_PRECONDITION, str(error))
    elif isinstance(error, TypeError | ValueError):
        call.finish(tf.errors.INVALID_ARGUMENT, str(error))
    else:
        call.finish(tf.errors.UNKNOWN, f"{type(error).__name__}: {error}")
    error.__traceback__ = None  # Its frames hold the request, which holds it.


def _query(spec: Spec, buffers: Buffers) -> int:
    (question,) = spec.how
    if question not in ("size", "included"):
        return int(getattr(runtime, question)())
    if not runtime.is_initialized():
        return -1 if question == "included" else runtime.size()
    try:
        process_set = process_set_of(spec.process_set)
    except ValueError:
        if question == "size":
            raise
        return -2
    return int(getattr(process_set, question)())


def _doubt(spec: Spec, buffers: Buffers) -> int:
    """An op, because XLA drops TensorFlow's own assertions."""
    group = process_set_of(spec.process_set).coordinator().group
    if buffers.read(0) and group.size > 1:
        raise ValueError(
            f"DistributedOptimizer(op=Sum) on rank {group.job_rank}: these gradients are equal on all ranks, "
            "and a distributed tape has summed gradients of the same variables before. There is no telling "
            "whether these come from that sum or have yet to be summed. Distribute only the tape or only the "
            "optimizer; to merely look at a sum, call allreduce() on a plain tape's gradients."
        )
    return 0


# The ops whose result is one number.
_NUMBERS: dict[str, Callable[[Spec, Buffers], Any]] = {
    "query": _query,
    "doubt": _doubt,
    "join": lambda spec, buffers: control.join(),
    "check": lambda spec, buffers: replicas.count_step(spec, buffers.read(0)),
}
