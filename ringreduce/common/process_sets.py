"""Process sets, where Horovod scripts import them from."""

from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.runtime import add_process_set, remove_process_set

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
