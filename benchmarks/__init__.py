"""ringreduce beside Horovod, gloo/DDP and bare mpi4py. Run `python -m benchmarks --help`.

rows.py says what is compared and the targets, collectives.py and training.py what one sample is, libraries.py
and calls.py how each library is called and launch.py with which settings, worker.py how samples are taken,
and results.py how they become a verdict. sweep/ puts many more cells through the same code. What the worker
imports also runs on Horovod's Python 3.9 and PyTorch 2.1.
"""
