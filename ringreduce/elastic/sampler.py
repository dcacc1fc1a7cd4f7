"""Dividing what is left of an epoch among however many ranks there now are."""

from __future__ import annotations

import random
import weakref
from collections.abc import Iterator, Sized
from typing import Any

from ringreduce import runtime
from ringreduce.collectives import control
from ringreduce.errors import RingreduceError

_samplers: weakref.WeakSet[ElasticSampler] = weakref.WeakSet()


class ElasticSampler:
    """Gives each sample to one rank once an epoch, through any number of relaunches. It never pads.

    The ranks take the samples in turn, so those that are done are always the first so many.
    If the last step has fewer samples than ranks, some ranks run a step fewer: call join() after the loop.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = 0
        self.processed_num = 0
        self._start = 0  # Where the pass began. len() counts from there, so that it holds still.
        self._in_pass = False  # A loader has begun to draw this epoch's samples.
        self._just_restored = False
        self._interrupted = False  # The restored state was in the middle of a pass.
        self._short_step_done = False
        self._batch_size = 0
        self._whole_batch = 0  # The loader's batch size, if it drops shorter ones.
        _samplers.add(self)

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch. Right after a restore, the epoch that was under way goes on."""
        if self._just_restored and epoch == self.epoch:
            return
        if self.uneven:
            control.join()
        self.epoch, self.processed_num, self._start = epoch, 0, 0
        self._in_pass = self._just_restored = False

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Note that every rank has used its next batch. `batch_size` is the loader's."""
        self._short_step_done = self.uneven
        self._batch_size = max(batch_size, self._batch_size)  # The last batch may be shorter on some ranks.
        self._advance(self._batch_size * runtime.size())

    @property
    def uneven(self) -> bool:
        """Whether the ranks are out of step until join(), because only some get a last batch."""
        left = len(self.dataset) - self.processed_num
        return self._short_step_done or (self._in_pass and 0 < left < runtime.size())

    def reset(self) -> None:
        """Horovod's call after a change of size. Here each pass looks at the size afresh."""

    def state_dict(self) -> dict[str, Any]:
        in_pass = self._in_pass or (self._just_restored and self._interrupted)
        order = {"seed": self.seed, "shuffle": self.shuffle, "samples": len(self.dataset)}
        return {"epoch": self.epoch, "processed_num": self.processed_num, "in_pass": in_pass, **order}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        done, samples = state_dict["processed_num"], len(self.dataset)
        before = state_dict.get("samples", samples)
        if before != samples and 0 < done < before:
            raise RingreduceError(
                f"rank {runtime.rank()}: the sampler stopped within an epoch of {before} samples, and the "
                f"dataset now has {samples}, so it cannot tell which are done. Give every rank the dataset "
                "as it was, or start afresh with another --state-dir."
            )
        self.epoch = state_dict["epoch"]
        self.processed_num = self._start = samples if 0 < before <= done else done
        self.seed, self.shuffle = state_dict.get("seed", self.seed), state_dict.get("shuffle", self.shuffle)
        self._interrupted = state_dict.get("in_pass", False)
        self._in_pass, self._just_restored, self._short_step_done = False, True, False

    def restored_exactly(self) -> None:
        """Called once the random generators are back too, with as many ranks as before."""

    def _end(self) -> int:
        """Where one rank would drop a short batch, all drop that step."""
        samples = len(self.dataset)
        return samples - (samples - self._start) % (self._whole_batch * runtime.size() or 1)

    def _advance(self, samples: int) -> None:
        done = self.processed_num + samples
        self.processed_num = done if done < self._end() else len(self.dataset)

    def _places(self) -> range:
        return range(self._start + runtime.rank(), self._end(), runtime.size())

    def __len__(self) -> int:
        return len(self._places())

    def __iter__(self) -> Iterator[int]:
        if self._in_pass and not self.uneven and self.processed_num >= len(self.dataset):
            self.processed_num = 0  # The script goes round again without set_epoch().
        self._start = self.processed_num
        self._in_pass, self._just_restored, self._batch_size = True, False, 0
        self._advance(0)
        order, places = list(range(len(self.dataset))), self._places()
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        yield from order[places.start : places.stop : places.step]


def settle() -> None:
    """After join()."""
    for sampler in _samplers:
        if sampler.uneven:
            sampler.processed_num, sampler._short_step_done = len(sampler.dataset), False
