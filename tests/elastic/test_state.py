import sys
import threading
from pathlib import Path

import pytest

from ringreduce.data import AsyncDataLoaderMixin, BaseDataLoader
from tests.launcher.tools import run
from tests.support.launch import run_checks


def test_the_state_classes():
    run_checks(2, Path(__file__).with_name("check_state.py"))


def test_ringrun_and_its_agents_do_without_numpy():
    modules = "sys, ringreduce.launcher.elastic.launch, ringreduce.launcher.keeper"
    assert run([sys.executable, "-c", f"import {modules}; print('numpy' in sys.modules)"]).stdout == "False\n"


class Squares(BaseDataLoader):
    def _iterate(self):
        yield from range(5)
        raise OSError("the disk went")

    def _process_batch(self, batch):
        return batch * batch


@pytest.mark.parametrize("size", [0, 1, 64])
def test_a_data_loader_starts_each_pass_afresh_and_raises_its_errors(size):
    loader = type("Prefetching", (AsyncDataLoaderMixin, Squares), {})(size)
    threads, seen = threading.active_count(), []
    assert next(iter(loader)) == 0
    with pytest.raises(OSError, match="the disk went"):
        seen.extend(iter(loader))
    assert seen == [0, 1, 4, 9, 16] and threading.active_count() <= threads


def test_a_pass_that_a_second_one_has_ended_raises():
    loader = type("Prefetching", (AsyncDataLoaderMixin, Squares), {})(1)
    with pytest.raises(RuntimeError, match="a second pass over this Prefetching"):
        for _ in loader:
            next(iter(loader))
