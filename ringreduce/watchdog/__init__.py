"""Explains, and if need be ends, a job that has stopped making progress.

    in each rank    member (its link to the warden), activity, stacks, uncaught, start; csrc/pulse.cpp
    on each host    warden, a side process with ward and network. It imports neither MPI nor NumPy.
    in one warden   judge, with records, analysis and reports

Messages are JSON objects, one to a line, and their `kind` says what they are.
"""
