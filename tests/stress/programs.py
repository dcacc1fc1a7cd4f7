"""What the ranks run: `python -m tests.stress.programs SEED COUNT`.

A program is one init() to shutdown(), drawn from its seed alike on every rank. The values are small whole
numbers, so every result is known exactly. After COUNT programs more follow, until the job is ended.
"""

import functools
import itertools
import os
import random
import sys
import threading
import time

import numpy as np

import ringreduce as hvd

DTYPES = ["int32", "int64", "float16", "float32", "float64"]
ROWS = [0, 1, 2, 7, 33, 250, 3000]
REDUCTIONS = {hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max}


def say(text):
    os.write(1, f"{text}\n".encode())


def check(subject, result, expected):
    if result.dtype != expected.dtype or not np.array_equal(result, expected):
        say(f"WRONG VALUE in {subject} on rank {hvd.rank()}: {result!r}, not {expected!r}")
        os._exit(3)


class Operation:
    KINDS = (
        "allreduce",
        "allreduce_",
        "grouped_allreduce",
        "allgather",
        "broadcast",
        "alltoall",
        "reducescatter",
    )

    def __init__(self, shared, process_set):
        self.process_set, self.ranks = process_set, process_set.ranks
        self.kind, self.op = shared.choice(self.KINDS), shared.choice(list(REDUCTIONS))
        self.dtype, self.rows, self.columns = shared.choice(DTYPES), shared.choice(ROWS), shared.randint(1, 4)
        self.root, self.salt = shared.choice(self.ranks), shared.randrange(1000)

    def __str__(self):
        return f"{self.kind} of {self.dtype} ({self.rows}, {self.columns}) among {self.ranks}"

    def values(self, rank):
        rows = {"allgather": self.rows + rank % 3, "alltoall": self.rows * len(self.ranks)}.get(
            self.kind, self.rows
        )
        numbers = np.arange(rows * self.columns) * (rank + 1) + self.salt + rank
        return (numbers % 61).astype(self.dtype).reshape(rows, self.columns)

    def expected(self):
        terms, place = [self.values(rank) for rank in self.ranks], self.ranks.index(hvd.rank())
        if self.kind == "allgather":
            return np.concatenate(terms)
        if self.kind == "broadcast":
            return self.values(self.root)
        if self.kind == "alltoall":
            return np.concatenate([np.split(term, len(terms))[place] for term in terms])
        reduced = REDUCTIONS[self.op](terms, axis=0).astype(self.dtype)
        return np.array_split(reduced, len(terms))[place] if self.kind == "reducescatter" else reduced

    def call(self, name, blocking):
        """Returns a function that waits, if need be, and checks the result."""
        own, options = self.values(hvd.rank()), {"name": name, "process_set": self.process_set}
        if "reduce" in self.kind:
            options["op"] = self.op
        elif self.kind == "broadcast":
            options["root_rank"] = self.root
        grouped = self.kind == "grouped_allreduce"
        function = self.kind if blocking else self.kind.rstrip("_") + "_async" + "_" * self.kind.endswith("_")
        outcome = getattr(hvd, function)([own, own.copy()] if grouped else own, **options)

        def finish():
            result = outcome if blocking else hvd.synchronize(outcome)
            if isinstance(result, tuple):  # alltoall_async adds the splits.
                result = result[0]
            for each in result if grouped else [result]:
                check(self, each, self.expected())

        return finish


class Program:
    def __init__(self, seed, rank, size):
        self.rank, self.size = rank, size
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {rank}")

    def run(self):
        shared, size = self.shared, self.size
        hosts = shared.choice([1, 1, 2, 3, size])
        settings = {
            "HOST_ID": [shared.randrange(hosts) for _ in range(size)][self.rank],
            "TRANSPORT": shared.choice(["auto", "auto", "ring", "hierarchical"]),
            "FUSION_THRESHOLD": shared.choice([0, 1000, 1 << 26]),
            "CACHE_CAPACITY": shared.choice([0, 3, 4096]),
            "SLOT_BYTES": shared.choice([0, 4096]),
            "SEGMENT_BYTES": shared.choice([0, 4096]),
        }
        os.environ.update({f"RINGREDUCE_{name}": str(value) for name, value in settings.items()})
        subsets = {tuple(sorted(shared.sample(range(size), shared.randrange(1, size)))) for _ in range(2)}
        self.sets = [hvd.ProcessSet(ranks) for ranks in sorted(subsets)]
        hvd.init(process_sets=self.sets)
        self.sets += [hvd.global_process_set] * 2
        for _ in range(shared.randint(3, 6)):
            shared.choice([self.in_order, self.in_any_order, self.in_any_order, self.messages, self.uneven])()
        self.dawdle()
        hvd.shutdown()

    def dawdle(self):
        if self.own.random() < 0.15:
            time.sleep(self.own.choice([0, 0.0005, 0.002, 0.007, 0.02]))

    def operations(self, most):
        drawn = [
            Operation(self.shared, self.shared.choice(self.sets)) for _ in range(self.shared.randint(1, most))
        ]
        return [(f"tensor {number}", each) for number, each in enumerate(drawn) if self.rank in each.ranks]

    def in_order(self):
        """Unnamed. Each rank decides for itself which calls block."""
        unfinished = []
        for _, operation in self.operations(8):
            self.dawdle()
            unfinished.append(operation.call(None, blocking=self.own.random() < 0.6))
        for finish in unfinished:
            finish()

    def in_any_order(self):
        """Named, from up to three threads. The names come again in later phases, with other shapes."""
        operations, count = self.operations(12), self.own.randint(1, 3)
        self.own.shuffle(operations)

        def work(share):
            unfinished = [self.dawdle() or operation.call(name, blocking=False) for name, operation in share]
            for finish in unfinished:
                finish()

        threads = [threading.Thread(target=work, args=(operations[i::count],)) for i in range(1, count)]
        for thread in threads:
            thread.start()
        work(operations[::count])
        for thread in threads:
            thread.join()

    def messages(self):
        checks = []
        for _ in range(self.shared.randint(1, 4)):
            sender, receiver = self.shared.sample(range(self.size), 2)
            sent = Operation(self.shared, hvd.global_process_set).values(sender)
            self.dawdle()
            if self.rank == sender:
                checks.append(functools.partial(hvd.synchronize, hvd.send_async(sent, receiver)))
            elif self.rank == receiver:
                received = np.zeros_like(sent)
                checks.append(functools.partial(hvd.synchronize, hvd.recv_async(received, sender)))
                checks.append(functools.partial(check, "a message", received, sent))
        for each in checks:
            each()

    def uneven(self):
        steps = [self.shared.randint(0, 4) for _ in range(self.size)]
        name = self.shared.choice([None, "gradient"])
        for step in range(steps[self.rank]):
            self.dawdle()
            total = sum(rank + 1 for rank in range(self.size) if step < steps[rank])
            result = hvd.allreduce(np.full(5, self.rank + 1), op=hvd.Sum, name=name)
            check("an allreduce before join", result, np.full(5, total))
        hvd.join()


def main(seed, count):
    def end_with_thread(failure):
        if not isinstance(failure.exc_value, hvd.PeerLeftError):
            sys.excepthook(failure.exc_type, failure.exc_value, failure.exc_traceback)

    threading.excepthook = end_with_thread
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    hvd.shutdown()
    for number in itertools.count():
        if number == count:
            say(f"rank {rank} is process {os.getpid()}")
        Program(f"{seed} {number}", rank, size).run()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
