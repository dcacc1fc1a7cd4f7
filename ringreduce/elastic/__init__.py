"""Elastic training: state that outlives its ranks, so that ringrun can start them again.

Names are loaded on first use, because ringrun's agents import this package and have no need of NumPy.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["ElasticSampler", "ObjectState", "State", "run"]
_HOMES = {"ElasticSampler": ".sampler", "ObjectState": ".objects", "State": ".state", "run": ".state"}

if TYPE_CHECKING:
    from ringreduce.elastic.objects import ObjectState
    from ringreduce.elastic.sampler import ElasticSampler
    from ringreduce.elastic.state import State, run
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
