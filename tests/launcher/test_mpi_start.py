"""Starting MPI under other launchers than ours, and under none."""

import shutil
import sys

import pytest

from ringreduce.mpi import devices, launchers, library, tuning
from tests.launcher.tools import (
    BIN,
    CENSUS,
    MPICH,
    needs_mpich,
    python,
    reports,
    ringrun,
    run,
    unlabelled_reports,
)

MPIRUN = [BIN / "mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
HYDRA = [MPICH / "bin/mpiexec", "-n", "2"]


def test_without_a_launcher_mpi_is_never_loaded():
    assert run(python("print(start(), 'mpi4py.MPI' in sys.modules)")).stdout == "None False\n"


@pytest.mark.parametrize(
    ("launcher", "vendor"), [(MPIRUN, "Open MPI"), pytest.param(HYDRA, "MPICH", marks=needs_mpich)]
)
def test_the_launchers_own_mpi_is_loaded(launcher, vendor):
    found = unlabelled_reports(run([*launcher, *python(CENSUS)]))
    assert [(each["rank"], each["sum"], each["mpi"]) for each in found] == [(0, 3, vendor), (1, 3, vendor)]


@needs_mpich
@pytest.mark.parametrize(
    "first", ["from mpi4py import MPI", f"os.environ['MPI4PY_LIBMPI'] = '{sys.prefix}/lib'"]
)
def test_the_wrong_mpi_stops_and_names_both(first):
    done = run([*HYDRA, *python(first + CENSUS)])
    assert done.returncode and '"rank"' not in done.stdout
    assert "started by MPICH's mpiexec, but mpi4py uses Open MPI" in done.stderr


def test_srun_without_pmi_is_not_many_jobs():
    done = run(python(CENSUS), env={"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"})
    assert done.returncode == 1 and "srun --mpi=pmix" in done.stderr


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # A batch script.
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"},
    ],
)
def test_a_lone_process_in_an_allocation_is_no_rank(environ):
    assert launchers.detect(environ) is None


def test_the_script_may_start_mpi_itself_and_start_is_repeatable():
    code = "from mpi4py import MPI; report([start() == start() == MPI.COMM_WORLD, start().size])"
    assert reports(ringrun("-np", "2", *python(code))) == [[True, 2]] * 2


def test_too_little_thread_support_is_named():
    code = "import mpi4py; mpi4py.rc.thread_level = 'funneled'; from mpi4py import MPI; start()"
    done = ringrun("-np", "1", *python(code))
    assert done.returncode == 1 and "without MPI_THREAD_MULTIPLE" in done.stderr


def test_children_of_a_rank_run_alone_and_say_so():
    code = f"""
        import subprocess
        world = start()
        subprocess.check_call({python("report(start())")!r})
        if os.fork() == 0:
            report(start())
            os._exit(0)
        os.wait()
        report(world.allreduce(1))
        finish()
    """
    done = ringrun("-np", "2", *python(code))
    assert reports(done) == [2, None, None] * 2
    assert done.stderr.count("child of a rank") == 4


def test_a_rank_that_is_late_for_init_is_awaited_aloud():
    late = "time.sleep(2 * int(os.environ['HOROVOD_RANK'])); os.environ['HOROVOD_START_TIMEOUT'] = '0.3'"
    done = ringrun("-np", "2", *python(late + CENSUS))
    assert len(reports(done)) == 2 and "[0] MPI has been starting for 0.3 s" in done.stderr


def test_defaults_yield_to_variables_and_to_parameter_files(tmp_path):
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("# mtl = cm\nbtl = self,tcp\nbtl_tcp_if_exclude=lo\n")
    mpi = library.default()
    defaults = tuning.safe_defaults(mpi, one_host=True) | tuning.on_interface("eth0")
    applied = tuning.unset(defaults, mpi, {"HOME": str(tmp_path), "OMPI_MCA_mpi_yield_when_idle": "0"})
    assert defaults.keys() - applied.keys() == {
        "OMPI_MCA_btl",
        "OMPI_MCA_mpi_yield_when_idle",
        tuning.TCP_INCLUDE,
    }


def test_defaults_never_rule_rdma_out(monkeypatch):
    monkeypatch.setattr(devices, "rdma_ports", lambda: [devices.Port("mlx5_0:1", "InfiniBand", True)])
    assert not tuning.safe_defaults(library.default(), one_host=False).keys() & set(tuning.TRANSPORT_CHOICES)


def test_a_library_of_any_name_is_recognised(tmp_path, monkeypatch):
    shutil.copy(library.default().path, tmp_path / "libmpi_site.so")
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi_site.so"))
    assert library.default().vendor is library.Vendor.OPEN_MPI


def test_a_library_that_is_not_there_is_named():
    done = ringrun("-np", "1", "true", env={"MPI4PY_LIBMPI": "/absent/libmpi.so"})
    assert done.returncode == 1 and "MPI4PY_LIBMPI is '/absent/libmpi.so'" in done.stderr
    assert "Traceback" not in done.stderr
