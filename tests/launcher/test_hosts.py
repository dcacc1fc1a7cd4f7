import pytest

from ringreduce.launcher import hosts
from ringreduce.launcher.failure import LaunchError


def placed(listed, size=None):
    return " ".join(f"{host.target}:{host.slots}" for host in hosts.place(listed, size))


@pytest.fixture
def hostfile(tmp_path):
    def read(data):
        (tmp_path / "hosts").write_bytes(data)
        return hosts.from_file(str(tmp_path / "hosts"))

    return read


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nb slots=1\n",
        b"a:2\nb",
        b"a\nb\na\n",
        b"a slots=2 max_slots=8\nb max-slots=1\n",
        b"\xef\xbb\xbfa slots=2\r\n\r\nb\r\n",
        b"# the lab\n\n  a\tslots = 2  # new\nb : 1\n",
        b"a 2\nb 1\nc slots=0\n",
        "a\u00a0slots=1\nA\nb\n".encode(),
    ],
)
def test_hostfiles_as_people_and_schedulers_write_them(hostfile, data):
    assert placed(hostfile(data)) == "a:2 b:1"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("b slots=two", "'two' is not a number of slots"),
        ("b slots=-1", "'-1' is not a number of slots"),
        ("b:", "'' is not a number of slots"),
        ("b gpus=2", "'gpus=2' is neither"),
        ("b c", "'c' is neither"),
        ("b:2 slots=3", "given twice"),
        ("b slots=4 max_slots=2", "less than slots"),
        ("-oProxyCommand=true", "is not a host name"),
        ("b;true", "is not a host name"),
        ("node[1-4]", "is not a host name"),
        ("eve@a", "another user"),
    ],
)
def test_an_error_gives_the_line(hostfile, line, problem):
    with pytest.raises(LaunchError, match=f"hosts, line 3: .*{problem}"):
        hostfile(f"a\n\n{line}\n".encode())


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"# none\n", "names no host"),
        ("a".encode("utf-16"), "line 1: .*UTF-8"),
        (b"\xef\xbb\xbfa\nb # caf\xe9\n", "line 2: .*Save the hostfile as UTF-8"),
    ],
)
def test_files_without_hosts(hostfile, data, problem):
    with pytest.raises(LaunchError, match=problem):
        hostfile(data)


@pytest.mark.parametrize(
    ("text", "size", "expected"),
    [
        ("a:2,ann@b:2", 3, "a:2 ann@b:1"),
        ("a:4,b:4", 2, "a:2"),
        ("a, b,", 5, "a:3 b:2"),
        ("a slots=1 max_slots=2,b slots=1 max_slots=9", 6, "a:2 b:4"),
    ],
)
def test_placement(text, size, expected):
    assert placed(hosts.from_list(text), size) == expected


def test_stated_slots_are_never_exceeded():
    with pytest.raises(LaunchError, match="5 ranks do not fit on a:2, b:2"):
        placed(hosts.from_list("a:2,b:2"), 5)


def test_slurm_gives_each_node_its_tasks():
    allocation = hosts.from_slurm({"SLURM_JOB_NODELIST": "a,b,c", "SLURM_TASKS_PER_NODE": "2(x2),1"})
    assert placed(allocation) == "a:2 b:2 c:1"
    assert placed(allocation, 9) == "a:3 b:3 c:3"
