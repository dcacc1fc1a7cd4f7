"""Elastic training for PyTorch."""

from ringreduce.elastic.objects import ObjectState
from ringreduce.elastic.state import State, run
from ringreduce.torch.elastic.sampler import ElasticSampler
from ringreduce.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
