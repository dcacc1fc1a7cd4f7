"""The elastic sampler, for PyTorch's DataLoader."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils.data import Sampler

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
        yield from super().__iter__()
