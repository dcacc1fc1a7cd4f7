"""The callbacks of ringreduce.keras, where Horovod also has them."""

from ringreduce.keras.callbacks import *  # noqa: F403
