"""What is installed, found without importing any of it."""

from __future__ import annotations

import platform
from collections.abc import Iterator

from ringreduce.errors import RingreduceError
from ringreduce.mpi import library
from ringreduce.version import __version__

CUPY = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
_OPTIONAL = {  # The distributions that provide it, and how to get one.
    "PyTorch": (("torch",), "pip install torch"),
    "TensorFlow": (("tensorflow", "tensorflow-cpu", "tf-nightly"), "pip install tensorflow"),
    "Keras": (("keras",), "pip install keras"),
    "CuPy, for CUDA tensors": (CUPY, "pip install 'ringreduce[cuda13]', or [cuda12]"),
    "NCCL's wheel": (("nvidia-nccl-cu12", "nvidia-nccl-cu13"), "it comes with the same extra"),
}


def versions() -> dict[str, str]:
    from importlib import metadata

    found = {"ringreduce": __version__, "python": platform.python_version()}
    for name in ["numpy", "mpi4py", *(name for names, _ in _OPTIONAL.values() for name in names)]:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def mpi() -> str:
    chosen = library.default()
    return f"{chosen}, started by {chosen.mpiexec()}"


def short_form() -> Iterator[str]:
    """The lines of `ringrun --check-build`."""
    yield f"ringreduce {__version__}"
    try:
        yield f"  [X] MPI: {mpi()}"
    except RingreduceError as error:
        yield f"  [ ] MPI: {error}"
    installed = versions()
    for title, (names, cure) in _OPTIONAL.items():
        found = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
        yield f"  [X] {title}: {found}" if found else f"  [ ] {title} ({cure})"
    yield "`ringreduce doctor` also examines the GPUs and networks, and tries each transport."
