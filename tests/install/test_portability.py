"""What the install matrix found, in a form cheap enough for every run of the tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ringreduce import memfd


def test_a_memory_file_has_no_name_and_is_not_inherited():
    with open(memfd.create("label"), "w+b") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:label (deleted)"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(OSError, match="memfd_create: Invalid argument"):
        memfd.create("long" * 100)


def test_a_library_is_found_under_a_name_that_it_does_not_have(tmp_path):
    def build(name: str, source: str, *flags: object) -> Path:
        command = [
            "g++",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{name}",
            "-o",
            tmp_path / name,
            *flags,
            "-xc",
            "-",
        ]
        subprocess.run(command, input=source, text=True, check=True)
        return tmp_path / name

    real = build("libreal.so.1", "int answer(void) { return 42; }")
    wanted = build("libwanted.so.1", "int answer(void) { return 0; }")
    source = "int answer(void); int ask(void) { return answer(); }"
    client = build("client.so", source, "-Wl,--no-as-needed", wanted)
    wanted.unlink()
    script = f"""
import ctypes, pathlib
from ringreduce.mpi import alias
ctypes.CDLL("{real}")
alias.provide("{wanted.name}", pathlib.Path("{real}"))
client = ctypes.CDLL("{client}")
print(client.ask(), client.answer())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "42 42\n"
