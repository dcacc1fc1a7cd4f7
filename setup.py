"""Builds csrc/ into ringreduce._native, which links no MPI, CUDA or framework."""

from pathlib import Path

import nanobind
from setuptools import Extension, setup

NANOBIND = Path(nanobind.source_dir()).parent

setup(
    ext_modules=[
        Extension(
            "ringreduce._native",
            sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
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
    ]
)
