"""ringreduce beside Horovod, gloo/DDP and bare mpi4py. Run `python -m benchmarks --help`.

rows.py says what is compared and the targets, workloads.py what one sample is, libraries.py how each library
is called and launch.py with which settings, worker.py how samples are taken, and results.py how they become
a verdict. What the worker imports also runs on Horovod's Python 3.9 and PyTorch 2.1.
"""
