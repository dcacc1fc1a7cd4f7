"""mpirun -np 4 python -m ringreduce.as_horovod train.py [arguments]"""

import os
import sys

from ringreduce.as_horovod import python_path

if len(sys.argv) < 2:
    sys.exit(f"usage: {__doc__}")
interpreter = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) - 1]  # With its options, such as -u.
os.execve(
    sys.executable, [*interpreter, *sys.argv[1:]], {**os.environ, "PYTHONPATH": python_path(os.environ)}
)
