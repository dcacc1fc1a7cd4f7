"""Recording traces, and reading them without the code under test."""

import json
import sys
import textwrap
from collections import defaultdict

from tests.support.launch import launch, run_script

STEPS = """
for step in range(10):
    time.sleep(0.03 if hvd.rank() == 1 else 0.005)
    hvd.allreduce(np.ones(1000, "float32"), name="gradient")
"""


def record(path, ranks, source, automatically=True, **environment):
    """The source finds the trace's path in TRACE."""
    environment |= {"RINGREDUCE_TIMELINE": str(path)} if automatically else {}
    return run_script(ranks, f"TRACE = {str(path)!r}\n{textwrap.dedent(source)}", env=environment)


def succeeds(job):
    assert job.returncode == 0, job.stdout
    return job.stdout


def ringreduce(*arguments, **options):
    return launch([sys.executable, "-m", "ringreduce", *arguments], **options)


def read(path):
    """The events. Perfetto drops a slice that overlaps another on its track without lying inside it."""
    events = json.loads(path.read_bytes())
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0, event
            tracks[event["tid"]].append(event)
    named = {event["tid"]: event["pid"] for event in events if event["name"] == "thread_name"}
    for thread, track in tracks.items():
        assert {event["pid"] for event in track} == {named[thread]}
        open_until = []
        for event in sorted(track, key=lambda event: (event["ts"], -event["dur"])):
            open_until = [end for end in open_until if end > event["ts"]]
            assert all(end >= event["ts"] + event["dur"] for end in open_until), event
            open_until.append(event["ts"] + event["dur"])
    return events


def slices(events, category, rank):
    return [event for event in events if event.get("cat") == category and event["pid"] == rank + 1]


def names(events, rank, category="tensor"):
    return [event["name"] for event in slices(events, category, rank)]
