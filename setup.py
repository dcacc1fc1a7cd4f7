"""Builds csrc/ into two extensions, which link no MPI, CUDA or framework."""

import platform
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup

if platform.libc_ver()[0] != "glibc":
    sys.exit("ringreduce needs Linux with glibc. On macOS, Windows or Alpine, use a container or WSL 2.")

NANOBIND = Path(nanobind.include_dir()).parent


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted({"csrc/nanobind.cpp", *map(str, Path(folder).glob("*.cpp"))}),
        depends=sorted(map(str, Path(folder).glob("*.h"))),
        include_dirs=[str(NANOBIND / part) for part in ("include", "src", "ext/robin_map/include")],
        libraries=["dl"],
        extra_compile_args=[
            "-std=c++17",
            "-O3",
            "-g0",
            "-fvisibility=hidden",
            "-fno-strict-aliasing",
            # Fused multiply-adds would round differently from one instruction set to the next.
            "-ffp-contract=off",
            # Lets loops with comparisons vectorise; results are unchanged.
            "-fno-trapping-math",
        ],
    )


setup(
    ext_modules=[
        extension("ringreduce._native", "csrc"),
        extension("ringreduce.tensorflow._kernels", "csrc/tensorflow"),
    ]
)
