"""Tells every rank, in the same words, how their requests differ."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import FREE, Signature, TensorType
from ringreduce.errors import name_ranks, rank_table
from ringreduce.transports.group import Group


class Account(NamedTuple):
    """One rank's side of the story."""

    signature: Signature
    call_site: str


class _Aspect(NamedTuple):
    words: str
    show: Callable[[Signature], str]
    cure: str


def hear(request: Request | None, group: Group) -> dict[int, Account]:
    """Collective. By rank in the job, without the ranks that have joined and lack the request."""
    own = json.dumps(request and [request.signature.encoded.decode(), request.call_site]).encode()
    told = zip(group.ranks, map(json.loads, group.allgather_bytes(own)), strict=True)
    return {rank: Account(Signature.decode(said[0].encode()), said[1]) for rank, said in told if said}


def explain(name: str | None, accounts: Mapping[int, Account], joined: set[int]) -> str | None:
    """The error's text, or None if the requests can run together after all."""
    signatures = list({account.signature for account in accounts.values()})
    collectives = {signature.collective for signature in signatures}
    subject = collectives.pop() if len(collectives) == 1 else "operation"
    subject += "" if name is None else f" {name!r}"

    if aspect := _find_difference(signatures):
        rows = table(accounts, aspect.show)
        return "\n".join([f"{subject}: the ranks disagree on {aspect.words}.", *rows, aspect.cure])
    if joined and not signatures[0].joinable:
        rows = table(accounts, lambda signature: signature.collective)
        cure = (
            "Only allreduce and barrier can run without them. Call it before join() or after, on every rank."
        )
        return "\n".join([f"{subject}: {name_ranks(joined)} had already called join().", *rows, cure])
    return None


_WHOLE_REQUEST = (
    _Aspect(
        "which collective comes next",
        lambda signature: signature.collective,
        "Call collectives in the same order on every rank, or give each a name of its own.",
    ),
    _Aspect("what it is for", lambda signature: signature.purpose, "Make the same call on every rank."),
    _Aspect(
        "the number of tensors",
        lambda signature: f"{len(signature.tensors)} tensors",
        "Pass the same tensors, in the same order, on every rank.",
    ),
    _Aspect("its op", lambda signature: f"op={signature.op}", "Pass the same op on every rank."),
    _Aspect(
        "its scale factors",
        lambda signature: f"prescale_factor={signature.prescale}, postscale_factor={signature.postscale}",
        "Pass the same factors on every rank; to weight the ranks, multiply each one's tensor first.",
    ),
    _Aspect(
        "its compression",
        lambda signature: f"compression to {signature.wire}" if signature.wire else "no compression",
        "Pass the same compression on every rank.",
    ),
    _Aspect(
        "its root rank",
        lambda signature: f"root_rank={signature.root}",
        "Pass the same root_rank on every rank.",
    ),
)

_TENSOR_CURES = {
    "dtype": "Convert the tensor to one dtype on every rank.",
    "shape": "Pad to one shape, or use allgather_ragged() to collect tensors of different shapes.",
    "device": "Move the tensor to the same kind of device on every rank.",
}


def _find_difference(signatures: list[Signature]) -> _Aspect | None:
    for aspect in _WHOLE_REQUEST:
        if len(set(map(aspect.show, signatures))) > 1:
            return aspect
    for index, types in enumerate(zip(*(signature.tensors for signature in signatures), strict=True)):
        for field, cure in _TENSOR_CURES.items():
            if len({getattr(each, field) for each in types}) > 1:
                alone = len(signatures[0].tensors) == 1
                words = f"its {field}" if alone else f"the {field} of tensor {index}"
                return _Aspect(words, _tensor_at(index, with_device=field == "device"), cure)
    return None


def _tensor_at(index: int, with_device: bool) -> Callable[[Signature], str]:
    def show(signature: Signature) -> str:
        tensor: TensorType = signature.tensors[index]
        shape = str(tensor.shape).replace(str(FREE), "*")
        return f"{tensor.dtype} {shape}" + (f" on {tensor.device}" if with_device else "")

    return show


def table(accounts: Mapping[int, Account], show: Callable[[Signature], str]) -> list[str]:
    return rank_table((rank, (show(each.signature), each.call_site)) for rank, each in accounts.items())
