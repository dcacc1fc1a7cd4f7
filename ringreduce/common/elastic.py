"""Elastic training's base classes, where Horovod scripts import them from."""

from ringreduce.elastic.objects import ObjectState
from ringreduce.elastic.state import State, run, run_fn

__all__ = ["ObjectState", "State", "run", "run_fn"]
