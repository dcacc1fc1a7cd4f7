"""NCCL over MPI. Like the real one, it holds its stream until the peers come, and min and max drop NaNs."""

import ctypes
import functools
import itertools
import os
import socket
import struct
import sys
import time

import ml_dtypes
import numpy as np
from mpi4py import MPI

from cupy import cuda
from cupy.cuda import memory

available = True
calls = []  # The names of the operations, for tests to look at.

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN = np.add, np.multiply, np.fmax, np.fmin
NCCL_INT8, NCCL_INT32, NCCL_INT64 = map(np.dtype, ("i1", "i4", "i8"))
NCCL_UINT8, NCCL_UINT32, NCCL_UINT64 = map(np.dtype, ("u1", "u4", "u8"))
NCCL_FLOAT16, NCCL_BFLOAT16, NCCL_FLOAT32, NCCL_FLOAT64 = map(
    np.dtype, ("f2", ml_dtypes.bfloat16, "f4", "f8")
)

_WORLD = MPI.COMM_WORLD
_tags = itertools.count(1000 + _WORLD.rank, _WORLD.size)
_group = None


class _Aborted(Exception):
    pass


def get_version():
    return 22809


def get_unique_id():
    return struct.pack("qq112x", _WORLD.rank, next(_tags))


def groupStart():
    global _group
    _group = []


def groupEnd():
    global _group
    posted, _group = _group, None
    if posted:
        communicator, stream = posted[0][:2]
        outgoing = {peer: array for _, _, sending, peer, array in posted if sending}
        incoming = {peer: array for _, _, sending, peer, array in posted if not sending}
        communicator._queue("sendrecv", stream, outgoing, list(incoming), list(incoming.values()), list)


def _view(address, count, dtype):
    memory.check(address, count * dtype.itemsize)
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


def _check_overlap(part, whole, index):
    """One buffer may lie inside the other only at the place that makes the operation in-place."""
    in_place = part.ctypes.data == whole.ctypes.data + index * part.nbytes
    assert in_place or not np.may_share_memory(part, whole), "the buffers overlap"


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert cuda.driver.ctxGetCurrent(), "this would use device 0"
        assert type(commId) is bytes and 0 <= rank < ndev
        leader, self._tag = struct.unpack("qq112x", commId)
        self._rank, self._everyone, self._ended = rank, range(ndev), False
        place = os.environ.get("NCCL_HOSTID", socket.gethostname()), cuda.runtime.deviceGetPCIBusId(0)
        members = [(rank, _WORLD.rank, place)]
        if _WORLD.rank == leader:
            members = sorted(members + [self._receive(MPI.ANY_SOURCE) for _ in range(ndev - 1)])
            for _, member, _ in members[1:]:
                _WORLD.send(members, member, self._tag)
        else:
            _WORLD.send(members[0], leader, self._tag)
            members = self._receive(leader)
        if len({place for _, _, place in members}) < ndev:
            raise RuntimeError("NCCL_ERROR_INVALID_USAGE: duplicate GPU")
        self._members = [member for _, member, _ in members]

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        outgoing = dict.fromkeys(self._everyone, _view(sendbuf, count, datatype))
        _check_overlap(outgoing[0], _view(recvbuf, count, datatype), 0)
        self._reduce("allReduce", stream, outgoing, _view(recvbuf, count, datatype), op)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        outgoing = dict(enumerate(self._parts(sendbuf, recvcount, datatype)))
        _check_overlap(
            _view(recvbuf, recvcount, datatype), self._parts(sendbuf, recvcount, datatype), self._rank
        )
        self._reduce("reduceScatter", stream, outgoing, _view(recvbuf, recvcount, datatype), op)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        outgoing = dict.fromkeys(self._everyone, _view(sendbuf, count, datatype))
        _check_overlap(outgoing[0], self._parts(recvbuf, count, datatype), self._rank)
        self._queue(
            "allGather", stream, outgoing, self._everyone, self._parts(recvbuf, count, datatype), list
        )

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        outgoing = dict.fromkeys(
            self._everyone if self._rank == root else (), _view(sendbuff, count, datatype)
        )
        self._queue("broadcast", stream, outgoing, [root], [_view(recvbuff, count, datatype)], list)

    def send(self, sendbuf, count, datatype, peer, stream):
        _group.append((self, stream, True, peer, _view(sendbuf, count, datatype)))

    def recv(self, recvbuf, count, datatype, peer, stream):
        _group.append((self, stream, False, peer, _view(recvbuf, count, datatype)))

    def check_async_error(self):
        if self._ended:
            raise RuntimeError("NCCL_ERROR_INVALID_ARGUMENT: invalid argument")

    def abort(self):
        assert cuda.driver.ctxGetCurrent(), "this would use device 0"
        calls.append("abort")
        self._ended = True

    def destroy(self):
        calls.append("destroy")
        self._ended = True

    def _parts(self, address, count, dtype):
        return _view(address, count * len(self._members), dtype).reshape(-1, count)

    def _reduce(self, name, stream, outgoing, target, op):
        self._queue(name, stream, outgoing, self._everyone, [target], lambda got: [functools.reduce(op, got)])

    def _queue(self, name, stream, outgoing, origins, targets, finish):
        def run():
            sends = [_WORLD.isend(a.tobytes(), self._members[to], self._tag) for to, a in outgoing.items()]
            try:
                got = [np.frombuffer(self._receive(self._members[r]), targets[0].dtype) for r in origins]
                self._poll(lambda: MPI.Request.Testall(sends))
            except _Aborted:
                return
            with np.errstate(all="ignore"):
                for target, values in zip(targets, finish(got), strict=True):
                    assert target.shape == values.shape, "the ranks' calls do not fit together"
                    target[...] = values

        watch = sys.modules["ringreduce.transports.cuda.gpu"].Gpu.own.watch
        assert watch._in_call.locked(), "an abort could free the communicator under this call"
        self.check_async_error()
        calls.append(name)
        cuda.streams[stream].queue(run)

    def _receive(self, origin):
        return self._poll(lambda: _WORLD.improbe(origin, self._tag)).recv()

    def _poll(self, attempt):
        while not (outcome := attempt()):
            if self._ended:
                raise _Aborted
            time.sleep(0.00005)
        return outcome
