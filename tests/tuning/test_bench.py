import csv
import json
import sys

import numpy as np
import pytest

from ringreduce import __main__ as cli
from ringreduce.diagnostics.bench import options
from ringreduce.diagnostics.bench.answers import Answers
from tests.diagnostics.tools import ringreduce, succeeds
from tests.gpu.conftest import double as double
from tests.support.launch import ringrun

BRIEF = ["-n", "2", "-w", "0", "-e", "1MiB", "-f", "50"]

SEVERAL = """
import os, shlex, sys
from ringreduce.__main__ import main
os.environ["RINGREDUCE_HOST_ID"] = "aba"[int(os.environ["RINGREDUCE_RANK"])]
sys.exit(max(main(shlex.split(line)) for line in sys.argv[1:]))
"""


def test_by_itself_it_starts_ranks_and_prints_a_table():
    lines = succeeds(ringreduce("bench", "all", *BRIEF)).splitlines()
    assert {"# ranks          2", "# transport      shared_memory", "# Wrong elements: 0"} <= set(lines)
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert [len(row) for row in rows] == [12] * 4 + [8] * 4 + [12] * 4 + [8] * 8
    assert [row[:4] for row in rows[3::4][:2]] == [
        ["1000000", "250000", "float32", "sum"],
        ["1000000", "125000", "float32", "-"],
    ]


def test_types_ops_and_formats_between_hosts(tmp_path):
    cases = ["--dtype int8 --op average", "--dtype float16 --op average", "--op product", "--op min"]
    cases += ["--compression bf16 --op average", "--compression fp16 --dtype float64"]
    lines = [
        f"bench all {' '.join(BRIEF)} {case} --format json -o {tmp_path}/{n}" for n, case in enumerate(cases)
    ]
    succeeds(ringrun(3, "-c", SEVERAL, *lines, f"bench -e 8 --format csv -o {tmp_path}/csv"))
    for number in range(len(cases)):
        report = json.loads((tmp_path / str(number)).read_text())
        assert report["ok"] and (report["ranks"], report["transport"]) == (3, "hierarchical")
        for each in report["results"]:
            load = {"allreduce": 4 / 3, "broadcast": 1}.get(each["collective"], 2 / 3)
            assert each["bus_bandwidth"] == pytest.approx(each["bytes"] / each["seconds"] * load)
    rows = csv.DictReader((tmp_path / "csv").read_text().splitlines())
    assert [(row["bytes"], row["in_place"], row["wrong"]) for row in rows] == [
        ("8", "False", "0"),
        ("8", "True", "0"),
    ]


def test_on_gpus(double):
    memory = "import cupy; cupy.cuda.runtime.memGetInfo = lambda: (1 << 20, 1 << 20)"
    line = "bench all -n 1 -w 1 -b 4000 -e 4000 --device cuda"
    job = ringrun(2, "-c", memory + SEVERAL, line, f"{line} -e 4MiB", env=double)
    assert job.returncode == 1, job.stdout
    for words in ("# transport      Nccl", "# Wrong elements: 0", "on this GPU, which has 1.0 MiB free"):
        assert job.stdout.count(words) == 1, job.stdout


def test_a_wrong_element_on_one_rank_or_an_unwritable_file_fails_the_job(tmp_path):
    spoil = """
import ringreduce as hvd
from ringreduce.diagnostics.bench.measure import COLLECTIVES
def allgather(tensor):
    result = hvd.allgather(tensor)
    result[-1] += hvd.rank() == 2
    return result
COLLECTIVES.allgather = allgather
"""
    job = ringrun(
        3,
        "-c",
        spoil + SEVERAL,
        "bench allgather -b 120 -e 240",
        f"bench -o {tmp_path}/no/file",
        "bench -o /dev/full",
        "bench -np 5",
    )
    assert job.returncode == 1 and "Traceback" not in job.stdout, job.stdout
    for words in (
        "2 elements were WRONG",
        "Give --output another file",
        "No space left",
        "the job has 3 ranks",
    ):
        assert job.stdout.count(words) == 1, job.stdout


def test_data_in_the_wrong_place_or_not_a_number_is_wrong():
    wanted = options.read(cli._parser().parse_args(["bench"]))
    ranks = [Answers("allreduce", wanted, rank, 300, np) for rank in range(300)]
    total = sum(each.source(2048) for each in ranks)
    assert ranks[7].wrong(total, 2048) == 0
    assert ranks[7].wrong(np.roll(total, 1024), 2048) > 1024
    assert ranks[7].wrong(total * np.nan, 2048) == ranks[7].wrong(total[1:], 2048) == 2048


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gather", "must be one of allreduce"),
        ("-b 0", "make no sense"),
        ("-b 2MiB -e 1MiB", "make no sense"),
        (f"-e {10**400}", "make no sense"),
        ("-e 100000GiB", "Keep --max-bytes below"),
        ("-e lots", "must be a size in bytes"),
        ("-f 1", "--factor is '1'"),
        ("-n 0", "--iterations is '0'"),
        ("-np 0", "-np is '0'"),
        ("--compression fp16 --dtype int32", "not int32"),
        ("allgather --compression fp16", "allreduce and reducescatter only"),
    ],
    ids=lambda text: text[:20],
)
def test_nonsense_is_refused_before_any_rank_starts(line, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/absent")
    assert cli.main(["bench", *line.split()]) == 1
    assert message in capsys.readouterr().err
