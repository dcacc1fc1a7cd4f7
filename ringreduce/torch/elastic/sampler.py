"""The elastic sampler, for PyTorch's DataLoader."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from torch.utils.data import BatchSampler, Sampler

from ringreduce.elastic import sampler


class ElasticSampler(sampler.ElasticSampler, Sampler[int]):
    """Gives each sample to one rank once an epoch, through any number of relaunches. It never pads.

    A DataLoader draws a seed whenever it starts. One that takes up a pass again has drawn it before, so the
    generator is put back, and dropout goes on as if nothing had happened.
    """

    _rewind_to: torch.Tensor | None = None

    def restored_exactly(self) -> None:
        self._rewind_to = torch.get_rng_state() if self._interrupted else None

    def __iter__(self) -> Iterator[int]:
        # As a generator, this runs after the loader's draw.
        if self._just_restored and self._rewind_to is not None:
            torch.set_rng_state(self._rewind_to)
        self._rewind_to = None
        # Nothing tells a sampler of the loader's drop_last, so look at who is drawing from it.
        batches = sys._getframe(1).f_locals.get("self")
        self._whole_batch = (
            batches.batch_size if isinstance(batches, BatchSampler) and batches.drop_last else 0
        )
        yield from super().__iter__()
