"""Builds csrc/ with the checks in this folder under each sanitizer, and runs them.

Python is left out, and with it the bindings in module.cpp: TSan must see every thread from its start.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.launch import ROOT

SANITIZERS = {"address": "address,undefined,float-cast-overflow", "thread": "thread"}
_BINDINGS = {"module.cpp", "nanobind.cpp"}
_FLAGS = ["-std=c++17", "-O1", "-g1", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing"]


def passes(sanitizers, folder):
    here, program = Path(__file__).parent, Path(folder, "checks")
    sources = [each for each in sorted(ROOT.glob("csrc/*.cpp")) if each.name not in _BINDINGS]
    flags = [*_FLAGS, f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-I{ROOT / 'csrc'}"]
    build = [os.environ.get("CXX", "c++"), *flags, *sources, *sorted(here.glob("*.cpp")), "-ldl", "-rdynamic"]
    subprocess.run([*build, "-o", program], check=True)
    # Older sanitizers cannot lay their memory out among a recent kernel's random addresses.
    fixed = ["setarch", "-R"]
    if subprocess.run([*fixed, "true"], capture_output=True).returncode:
        fixed = []
    options = {"TSAN_OPTIONS": "halt_on_error=1 die_after_fork=0", "UBSAN_OPTIONS": "print_stacktrace=1"}
    return subprocess.run([*fixed, program], env={**options, **os.environ}, timeout=600).returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sanitize", description=__doc__)
    parser.add_argument("--only", choices=SANITIZERS)
    only = parser.parse_args().only
    clean = True
    for sanitizers in [SANITIZERS[only]] if only else SANITIZERS.values():
        print(f"-fsanitize={sanitizers}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            clean &= passes(sanitizers, folder)
    print("Clean." if clean else "FAILED.")
    return not clean


if __name__ == "__main__":
    sys.exit(main())
