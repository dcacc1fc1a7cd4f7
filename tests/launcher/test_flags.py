import shlex
import threading

import pytest

from ringreduce import settings
from ringreduce.diagnostics.doctor import software
from ringreduce.launcher import cli, flags, plan

HOROVOD_STYLE = """\
controller: gloo
params:
  fusion_threshold_mb: 32
  cycle_time_ms: 10
  cache_capacity: 2048
  hierarchical_allreduce: true
autotune:
  enabled: false
  log_file: tuning.csv
timeline:
  filename: trace.json
  mark_cycles: true
stall_check:
  enabled: false
  warning_time_seconds: 120
library_options:
  num_nccl_streams: 2
logging:
  level: INFO
  hide_timestamp: true
"""


def planned(line):
    return plan.make(flags.parse(shlex.split(line)))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)


def test_flags_become_settings():
    made = planned("-np 1 --fusion-threshold-mb 0.5 --hierarchical-allreduce --log-without-timestamp true")
    expected = settings.Settings(fusion_threshold=1 << 19, gpu_transport="hierarchical", log_hide_time=True)
    assert settings.load(made.exports) == expected


def test_the_command_keeps_words_that_look_like_our_flags():
    made = planned(
        "-np 2 --mpi-args '--mca a b' --binding-args --report-bindings python t.py -np 3 -- -H '' -h"
    )
    assert (made.size, made.command) == (2, ["python", "t.py", "-np", "3", "--", "-H", "", "-h"])
    assert made.mpi_arguments == ["--report-bindings", "--mca", "a", "b"]


@pytest.mark.parametrize("spellings", flags.NO_EFFECT)
def test_a_flag_without_effect_costs_one_line(spellings, capsys):
    for flag in spellings.split():
        assert cli.main(["-np", "1", flag, *["1"] * flags.NO_EFFECT[spellings][0], "--dry-run", "true"]) == 0
        output = capsys.readouterr()
        assert "command: true\n" in output.out
        assert output.err.startswith(f"ringrun: {flag} has no effect: ") and output.err.count("\n") == 1


def test_a_variable_without_effect_costs_one_line():
    (note,) = flags.notes(flags.parse([]), {"HOROVOD_CYCLE_TIME": "5", "HOROVOD_CACHE_CAPACITY": "1"})
    assert note.startswith("HOROVOD_CYCLE_TIME has no effect")


def test_a_dry_run_shows_the_plan_without_secrets(capsys):
    line = "--dry-run -np 3 -H a:2,ann@b:4 -x TOKEN=hush --transport ring python 't rain.py'"
    assert cli.main(shlex.split(line)) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("a: ranks 0-1, through ssh\nann@b: rank 2, through ssh\n")
    assert "python 't rain.py'" in shown and "RINGREDUCE_TRANSPORT=ring" in shown
    assert "TOKEN" in shown and "hush" not in shown


def test_check_build_finds_mpi(capsys):
    assert cli.main(["-cb"]) == 0
    assert "[X] MPI: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("true", "-np N"),
        ("-np 2", "no command"),
        ("-np", "expected one argument"),
        ("-np 0 true", "-np is '0', but must be a whole number, 1 or more"),
        ("-np 1 --cache-capacity -1 true", "--cache-capacity is '-1', but must be"),
        ("-np 1 -x HOROVOD_LOG_LEVEL=loud true", "HOROVOD_LOG_LEVEL is 'loud'"),
        ("-np 1 --fuse true", "--fuse"),
        ("-np 1 -x NO_SUCH_VARIABLE true", "no such variable"),
        ("-np 1 -H a --hostfile b true", "Give one of them"),
        ("-np 1 --hostfile absent true", "absent: No such file"),
        ("-np 1 --config-file absent true", "absent: No such file"),
        ("-np 1 -i absent true", "ssh key absent"),
        ('-np 1 --mpi-args "\'" true', "No closing quotation"),
        ("-np 2 --mpi-args '-np 3' true", "give -np to ringrun itself"),
        ("-np 1 --mpi-args -- true", "--mpi-args needs a value"),
        ("-np 1 --fusion-threshold-mb 1e308 true", "must be a number of MiB"),
    ],
)
def test_usage_errors(line, message, capsys):
    assert cli.main(["--dry-run", *shlex.split(line)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_horovod_config_file_is_read_and_the_command_line_wins(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(HOROVOD_STYLE, encoding, newline="\r\n")
    options = flags.parse(shlex.split("-np 1 --cache-capacity 9 --config-file c.yaml true"))
    assert settings.load(plan.make(options).exports) == settings.Settings(
        fusion_threshold=32 << 20,
        cache_capacity=9,
        gpu_transport="hierarchical",
        log_level="INFO",
        log_hide_time=True,
        stall_check_disable=True,
        stall_check_time_seconds=120,
        timeline="trace.json",
        timeline_mark_cycles=True,
        autotune_log="tuning.csv",
    )
    assert {"--gloo", "--cycle-time-ms"} <= options.notes.keys()


def test_any_flag_can_be_a_key(tmp_path):
    (tmp_path / "c.yaml").write_text("np: 3\nhosts: ['a:2', 'b:2']\nssh-port: 2222\nx: [A=1, B=]\ntcp: yes\n")
    made = planned("--config-file c.yaml true")
    assert [(host.name, host.slots) for host in made.hosts] == [("a", 2), ("b", 1)]
    assert made.exports == {"A": "1", "B": ""} and made.sockets_only and "2222" in made.routes[made.hosts[0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  cache_capacty: 1\n", "line 2: unknown key cache_capacty. Did you mean cache_capacity?"),
        ("\n\ntransport: fast\n", "line 3: --transport is 'fast', but must be one of"),
        ("tcp: perhaps\n", "line 1: tcp must be true or false"),
        ("np: 1\nnp: 2\n", "line 2: np is given twice"),
        ("np: [1, 2]\n", "line 1: np takes one value"),
        ("parms:\n  a: 1\n", "parms is no section"),
        ("- np\n", "line 1: expected `key: value`"),
        ("params:\n\tcache_capacity: 1\n", "not valid YAML"),
    ],
)
def test_config_errors_give_the_line(tmp_path, capsys, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert cli.main(["--dry-run", "-np", "1", "--config-file", "c.yaml", "true"]) == 2
    assert message in capsys.readouterr().err


def test_slots_is_short_for_slots_per_host():
    assert flags.parse(["--slots", "4", "true"]).slots_per_host == 4


def test_an_endless_timeout_fits_a_timer():
    assert planned("-np 1 --start-timeout 1e12 true").start_timeout < threading.TIMEOUT_MAX


@pytest.mark.parametrize("prefix", settings.PREFIXES)
def test_an_exported_setting_beats_the_config_file(tmp_path, prefix):
    (file := tmp_path / "flags.yaml").write_text("fusion_threshold_mb: 64\n")
    made = planned(f"-np 1 --config-file {file} -x {prefix}FUSION_THRESHOLD=0 true")
    assert settings.load(made.exports).fusion_threshold == 0


def test_an_exported_variable_without_effect_costs_one_line(capsys):
    assert cli.main(["--dry-run", "-np", "1", "-x", "HOROVOD_CYCLE_TIME=5", "true"]) == 0
    assert "HOROVOD_CYCLE_TIME has no effect" in capsys.readouterr().err


def test_check_build_is_the_doctors_short_form(capsys):
    assert cli.main(["--check-build"]) == 0
    assert capsys.readouterr().out.splitlines() == list(software.short_form())
