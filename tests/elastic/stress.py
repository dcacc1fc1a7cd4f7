"""Seeded runs that kill ranks and whole hosts: at any moment, in a commit, and during recovery.

    python -m tests.elastic.stress [--runs 50] [--first 0]

Every run must finish, with equal replicas and each sample counted once in each epoch. Even seeds insist on
the full number of ranks, and must end with the weights of an undisturbed run. Odd seeds shrink and grow.
The seed fixes the faults, but not the instruction at which each one strikes.
"""

import argparse
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.cluster.tools import assert_no_processes
from tests.elastic.tools import Run, kill_host, signal_all
from tests.support.hosts import Cluster

LAYOUTS = [{"host1": 1, "host2": 1}, {"host1": 1, "host2": 1, "host3": 1}, {"host1": 2, "host3": 1}]
STEPS = 21  # With three ranks; fewer ranks take more.
TORCH_EVERY = 11  # Most runs use NumPy, which starts five times sooner.


def strike(run, rng, mortal):
    """One fault, which leaves alone the one host that is not `mortal`. Returns its name."""
    moment, victim = rng.choice(["any", "any", "commit"]), rng.choice(["rank", "host"])
    host, ranks = rng.choice(mortal), run.ranks()
    if moment == "commit":
        trapped = run.spring_trap()
        host, ranks = trapped["trapped"], {0: run.ranks()[trapped["rank"]]}
    if victim == "host" and host in mortal:
        kill_host(run.cluster, host)
    else:
        victim = "rank"
        while not ranks:
            time.sleep(0.02)
            assert run.process.poll() is None, run.output
            ranks = run.ranks()
        signal_all([ranks[rng.choice(sorted(ranks))]], "kill")
    return f"{victim} in a commit" if moment == "commit" else victim


def disturb(run, rng, hosts):
    mortal, faults = rng.sample(hosts, len(hosts) - 1), []
    for step in sorted(rng.sample(range(1, STEPS), rng.randint(1, 2))):
        run.until_step(step)
        time.sleep(rng.uniform(0, 0.03))
        faults.append(strike(run, rng, mortal))
        if rng.random() < 0.3:
            time.sleep(rng.uniform(0, 1))
            faults.append(f"{strike(run, rng, mortal)}, soon after another")
    return faults


def one_run(seed, cluster, folder, references):
    rng = random.Random(seed)
    layout, framework = rng.choice(LAYOUTS), "numpy" if seed % TORCH_EVERY else "torch"
    hosts = ",".join(f"{host}:{slots}" for host, slots in layout.items())
    exact = seed % 2 == 0
    if exact and (hosts, framework) not in references:
        with Run(folder, "-H", hosts, cluster=cluster, framework=framework) as run:
            references[hosts, framework] = run.finish()
    least, cooldown = (sum(layout.values()), 0.1) if exact else (1, rng.choice([0.5, 60]))
    flags = "-H", hosts, "--min-np", least, "--blacklist-cooldown-range", cooldown, cooldown
    with Run(folder, *flags, cluster=cluster, framework=framework) as run:
        faults = disturb(run, rng, list(layout))
        digest = run.finish()
    assert not exact or digest == references[hosts, framework], f"the weights differ:\n{run.output}"
    setbacks = re.findall(
        r"^ringrun: (?!starting|the hosts have|.* is left out|.* slots are).*", run.output, re.M
    )
    assert len(setbacks) <= len(faults), f"{faults} do not explain all that went wrong:\n{run.output}"
    assert_no_processes(cluster)
    print(f"seed {seed}: {framework} on {hosts}; killed {'; '.join(faults)}; (step, size) {run.starts()}")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    references, faults, failed = {}, Counter(), []
    for seed in range(options.first, options.first + options.runs):
        with Cluster(3) as cluster, tempfile.TemporaryDirectory() as folder:
            try:
                faults.update(one_run(seed, cluster, Path(folder), references))
            except AssertionError as error:
                print(f"seed {seed} FAILED: {error}")
                failed.append(seed)
        sys.stdout.flush()
    print(f"{options.runs - len(failed)} of {options.runs} runs passed. Kills: {dict(faults)}")
    return f"failed seeds: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
