"""Dividing a data set among the ranks without repeating any sample."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import torch
from torch.utils.data import Sampler

from ringreduce.process_sets import ProcessSet, global_process_set


class UnpaddedSampler(Sampler[int]):
    """Gives every sample to exactly one rank, where DistributedSampler pads with repeats.

    Some ranks get one sample more than others. Evaluate with average_metric(), and end a training
    epoch with join().
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool = False,
        seed: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self._process_set = process_set

    def set_epoch(self, epoch: int) -> None:
        """Shuffle in another order."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._places())

    def __iter__(self) -> Iterator[int]:
        if not self.shuffle:
            return iter(self._places())
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order, places = torch.randperm(len(self.dataset), generator=generator, device="cpu"), self._places()
        return iter(order[places.start :: places.step].tolist())

    def _places(self) -> range:
        group = self._process_set.coordinator().group
        return range(group.rank, len(self.dataset), group.size)
