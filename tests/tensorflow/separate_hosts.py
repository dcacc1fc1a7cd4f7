"""A pytest plugin that makes every rank count as a host, with the smallest buckets."""

import os

os.environ.update(RINGREDUCE_HOST_ID=str(os.getpid()), RINGREDUCE_BUCKET_BYTES="1")
