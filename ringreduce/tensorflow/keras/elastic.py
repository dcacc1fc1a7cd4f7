"""The elastic training of ringreduce.keras, where Horovod also has it."""

from ringreduce.keras.elastic import *  # noqa: F403
