"""The cells of the matrix. Each gets a new environment, and returns a line for the table."""

from __future__ import annotations

import json
import re
import sysconfig
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.install.supplies import BUILT_FROM, ROOT, Supplies, copy, source_files
from tests.install.user import Shell, expect

OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.13"
SHARED_PYTHON = "3.12"  # Both the oldest and the newest PyTorch are built for it.
TRAINING_TIMEOUT = 300
SYSTEM_LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))


def oldest(name: str) -> str:
    """The requirement that picks the first release which pyproject.toml admits."""
    (version,) = set(re.findall(rf'"{name}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    return f"{name}=={version}"


class Environment:
    """A virtual environment that is never activated, and a copy of the tests without the package."""

    def __init__(self, shell: Shell, supplies: Supplies, version: str) -> None:
        self.shell, self.supplies, self.version = shell, supplies, version
        self.prefix = shell.cache / f"environment-{version}"
        self.python = self.prefix / "bin/python"
        self.ringrun = [self.prefix / "bin/ringrun", "-np", 2]
        self.torch = oldest("torch") if version == OLDEST_PYTHON else "torch"
        shell(supplies.pythons[version], "-m", "venv", "--clear", "--without-pip", self.prefix)
        copy([name for name in source_files() if name.startswith(("tests/", "pyproject"))], shell.folder)

    def pip(self, *arguments: object) -> None:
        self.shell(self.supplies.tools / "pip", "--python", self.python, *arguments)

    def add(self, *arguments: object) -> None:
        self.shell(self.supplies.tools / "uv", "pip", "install", "--python", self.python, *arguments)

    def wheel(self) -> Path:
        """Built from the sdist, once for each Python."""
        if not self.supplies.wheel(self.version):
            # Given the name too, pip finds the wheel that it built when it installed the sdist.
            named = f"ringreduce @ {self.supplies.sdist.as_uri()}"
            self.pip("wheel", "--no-deps", "--wheel-dir", self.supplies.wheels, named)
        return self.supplies.wheel(self.version)

    def train(self, *launcher: object, mpi_in: Path | None = None, **variables: str) -> dict[str, str]:
        command = launcher or [*self.ringrun, "python"]
        output = self.shell(*command, "tests/install/train.py", timeout=TRAINING_TIMEOUT, **variables)
        reports = re.findall(r"trained (\{.*\})", output)
        expect(len(reports) == 1, f"{len(reports)} processes were rank 0")
        facts = json.loads(reports[0])
        expect(facts["size"] == 2 and facts["user"] != 0, f"not 2 ranks of an ordinary user: {facts}")
        expect(Path(facts["package"]).is_relative_to(self.prefix), f"not the installed package: {facts}")
        ours = [Path(path).is_relative_to(mpi_in or self.prefix) for path in facts["libraries"]]
        expect(ours == [True], f"not the MPI in {mpi_in or self.prefix} alone: {facts}")
        return facts

    def check(self, ranks: int, *arguments: str, **variables: str) -> int:
        """Runs check_*.py files inside ranks, and returns how many tests each passed."""
        pytest = ["-m", "pytest", "-q", "--tb=short", "-x", "-o", "python_files=check_*.py"]
        output = self.shell(self.ringrun[0], "-np", ranks, self.python, *pytest, *arguments, **variables)
        counts = re.findall(r"\b([1-9]\d*) passed", output)
        expect(len(counts) == ranks, f"{len(counts)} of {ranks} ranks passed")
        return int(counts[0])


def install(route: str, framework_first: bool, env: Environment) -> str:
    if framework_first:
        env.add(env.torch)
    if route == "git":
        env.pip("install", f"git+{env.supplies.repository.as_uri()}")
    else:
        env.pip("install", env.wheel() if route == "wheel" else env.supplies.sdist)
    if not framework_first:
        env.shell(*env.ringrun, "python", "tests/install/smoke.py", timeout=TRAINING_TIMEOUT)
        env.add(env.torch)
    facts = env.train()
    order = "before" if framework_first else "after"
    return f"PyTorch {facts['torch']} installed {order}, {facts['mpi']}"


def offline(env: Environment) -> str:
    """Builds the wheel that the other cells of this Python use."""
    tools = [oldest("setuptools"), oldest("nanobind")]
    env.add(*tools)
    flags = ["--no-index", "--no-deps", "--no-build-isolation"]
    env.pip("wheel", *flags, "--no-cache-dir", "--wheel-dir", env.supplies.wheels, env.supplies.sdist)
    env.pip("install", *flags, env.wheel())
    env.add(env.wheel())  # Now its dependencies.
    env.shell(*env.ringrun, "python", "tests/install/smoke.py", timeout=TRAINING_TIMEOUT)
    return f"built with {' and '.join(tools)}"


def contents(env: Environment) -> str:
    """Types and CUDA sources are among the files, and a link has become what it points to."""
    needed = {name: (ROOT / name).read_bytes() for name in source_files() if name.startswith(BUILT_FROM)}
    with tarfile.open(env.supplies.sdist) as sdist:
        files = [member for member in sdist if member.isfile()]
        packed = {member.name.partition("/")[2]: sdist.extractfile(member).read() for member in files}
    wrong = [name for name in needed if packed.get(name) != needed[name]]
    expect(not wrong, f"missing or changed in the sdist: {wrong}")

    with zipfile.ZipFile(env.wheel()) as wheel:
        packed = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}
    package = {name for name in needed if name.startswith("ringreduce/")}
    wrong = [name for name in package if packed.get(name) != needed[name]]
    expect(not wrong, f"missing or changed in the wheel: {wrong}")
    others = packed.keys() - package
    expect(all(name.endswith(".so") for name in others), f"stray files in the wheel: {others}")
    shipped = sorted(Path(name).name for name in package if not name.endswith(".py"))
    return ", ".join(shipped)


def oldest_dependencies(env: Environment) -> str:
    names = ("cloudpickle", "mpi4py", "numpy", "psutil", "pyyaml")
    env.add(env.wheel(), env.torch, *map(oldest, names))
    return f"{', '.join(map(oldest, names))}, {env.train()['mpi']}"


def pytorch(requirement: str, env: Environment) -> str:
    env.add(requirement, env.wheel(), "pytest", "ml_dtypes")
    facts = env.train()
    env.shell(env.python, "-m", "pytest", "-q", "tests/test_torch_internals.py")
    passed = env.check(3, "tests/training") + env.check(2, "tests/behaviour")
    return f"PyTorch {facts['torch']}: {passed} tests"


def system_mpi(name: str, library: str, env: Environment) -> str:
    """Each way of choosing it that docs/installing.md gives."""
    path = SYSTEM_LIBRARIES / library
    expect(path.exists(), f"{path} is missing: apt-get install openmpi-bin mpich")
    env.add(env.wheel(), env.torch, "pytest", "ml_dtypes")
    train = partial(env.train, mpi_in=path.resolve(), RINGREDUCE_TRANSPORT="ring")
    train(f"mpiexec.{name}", "-n", 2, env.python, OMPI_MCA_rmaps_base_oversubscribe="1")
    facts = train(MPI4PY_LIBMPI=library)
    passed = env.check(2, "tests/behaviour", "-k", "ring and numpy", MPI4PY_LIBMPI=library)
    if name == "openmpi":  # Where both are installed, it is found first.
        env.pip("uninstall", "--yes", "openmpi")
        train()
    return f"{facts['mpi']}: {passed} tests"


@dataclass(frozen=True)
class Cell:
    name: str
    python: str
    run: Callable[[Environment], str]


# Each route and each Python meets both orders.
CELLS = [
    Cell(f"sdist-{OLDEST_PYTHON}", OLDEST_PYTHON, partial(install, "sdist", True)),
    Cell(f"wheel-{OLDEST_PYTHON}", OLDEST_PYTHON, partial(install, "wheel", False)),
    Cell(f"git-{OLDEST_PYTHON}", OLDEST_PYTHON, partial(install, "git", False)),
    Cell(f"sdist-{NEWEST_PYTHON}", NEWEST_PYTHON, partial(install, "sdist", False)),
    Cell(f"wheel-{NEWEST_PYTHON}", NEWEST_PYTHON, partial(install, "wheel", True)),
    Cell(f"git-{NEWEST_PYTHON}", NEWEST_PYTHON, partial(install, "git", True)),
    Cell("offline", SHARED_PYTHON, offline),
    Cell("contents", SHARED_PYTHON, contents),
    Cell("torch-oldest", SHARED_PYTHON, partial(pytorch, oldest("torch"))),
    Cell("torch-newest", SHARED_PYTHON, partial(pytorch, "torch")),
    Cell("dependencies-oldest", OLDEST_PYTHON, oldest_dependencies),
    Cell("debian-openmpi", NEWEST_PYTHON, partial(system_mpi, "openmpi", "libmpi.so.40")),
    Cell("debian-mpich", OLDEST_PYTHON, partial(system_mpi, "mpich", "libmpich.so.12")),
]
