"""Jobs that start on several hosts."""

import os

import pytest

from tests.cluster.tools import HOMES, LAYOUT, start_lingering, with_ssh
from tests.launcher.tools import CENSUS, MPICH, needs_mpich, python, reports
from tests.support import ssh

AWKWARD = [
    "two  words",
    "",
    "it's",
    '"q"',
    "$HOME `id` \\",
    "a\nb\n",
    "*",
    ";",
    ":",
    "-np",
    "é",
    os.fsdecode(b"\xff"),
]


@pytest.mark.parametrize(
    ("launch_host", "environ", "vendor"),
    [
        ("launcher", {}, "Open MPI"),
        ("host2", {}, "Open MPI"),
        pytest.param("launcher", {"MPI4PY_LIBMPI": str(MPICH / "lib")}, "MPICH", marks=needs_mpich),
    ],
)
def test_a_job_finds_the_one_network_that_works(cluster, launch_host, environ, vendor):
    done = cluster.run(["ringrun", "-np", "4", "-H", LAYOUT, *python(CENSUS)], host=launch_host, env=environ)
    assert reports(done) == [
        {"rank": r, "host": host, "sum": 10, "mpi": vendor} for r, host in enumerate(HOMES)
    ]
    assert done.stderr == ""


def test_arguments_variables_directory_and_input_arrive_byte_for_byte(cluster, tmp_path):
    (folder := tmp_path / "my $ 'work'").mkdir()
    (folder / "asyncio.py").write_text("raise SystemExit('the agent imported a file of the user')")
    code = """
        names = ["PATH", "NCCL_SOCKET_IFNAME", "DISPLAY", "XAUTHORITY"]
        values = [[os.environ[f"{kind}{n}"] for n in range(len(sys.argv) - 1)] for kind in ("SET", "GIVEN")]
        report([sys.argv[1:], *values, os.getcwd(), *map(os.environ.get, names), sys.stdin.read()])
    """
    given = [word for n, value in enumerate(AWKWARD) for word in ("-x", f"GIVEN{n}={value}")]
    environ = {f"SET{n}": value for n, value in enumerate(AWKWARD)} | {"DISPLAY": ":1", "XAUTHORITY": "mine"}
    environ |= with_ssh(tmp_path, f'printf "Welcome\\nno newline"; exec {ssh.BIN}/ssh "$@"')
    command = ["ringrun", "-H", "host1,host2", "-x", "XAUTHORITY", *given, *python(code), *AWKWARD]
    done = cluster.run(command, env=environ, cwd=folder, input="typed")
    common = [AWKWARD, AWKWARD, AWKWARD, str(folder), environ["PATH"], "=eth0", None, "mine"]
    assert reports(done) == [[*common, "typed"], [*common, ""]]


def test_secrets_stay_out_of_process_listings(cluster):
    job = start_lingering(cluster, "-x", "TOKEN", env={"TOKEN": "hush-hush"})
    processes = [each for host in ("launcher", "host1", "host2") for each in cluster.processes(host)]
    listings = [" ".join(each.cmdline()) for each in processes]
    knowing = [each for each in cluster.processes("host2") if each.environ().get("TOKEN") == "hush-hush"]
    job.terminate()
    assert knowing and not any("hush-hush" in listing for listing in listings)


def test_one_host_under_two_names_is_one_host(cluster):
    done = cluster.run(["ringrun", "-H", f"host1,{cluster.address('host1')},host2", *python(CENSUS)])
    assert [each["host"] for each in reports(done)] == ["host1", "host1", "host2"]
    assert "host1 and 10.77.0.1 are one host" in done.stderr


def test_run_needs_no_shared_temporary_folder(cluster):
    code = """
        from ringreduce.launcher.function import run
        print(run(lambda: socket.gethostname(), num_proc=3, hosts="host2:1,host1:2"))
    """
    done = cluster.run(python(code))
    assert done.stdout == "['host2', 'host1', 'host1']\n", done.stderr


def test_training_on_unequal_hosts_equals_one_process(cluster):
    script = os.path.join(os.path.dirname(__file__), "train.py")
    assert (
        reports(cluster.run(["ringrun", "-np", "4", "-H", LAYOUT, "python", script], timeout=180)) == [4] * 4
    )
