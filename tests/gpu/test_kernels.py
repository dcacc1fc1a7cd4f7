import ctypes
import re
from importlib.metadata import files

import pytest

from ringreduce.transports.cuda.memory import KERNELS, OPTIONS, SOURCE


def compile_with_nvrtc(architecture):
    """With the option that CuPy adds. Returns the PTX; a real architecture makes NVRTC assemble it too."""
    libraries = {file.name: file.locate() for file in files("nvidia-cuda-nvrtc") if ".so" in file.name}
    ctypes.CDLL(
        next(str(path) for name, path in libraries.items() if name.startswith("libnvrtc-builtins.so"))
    )
    nvrtc = ctypes.CDLL(next(str(path) for name, path in libraries.items() if name.startswith("libnvrtc.so")))
    program = ctypes.c_void_p()

    def read(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    options = [each.encode() for each in (*OPTIONS, "-ftz=true", f"-arch={architecture}")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), b"kernels.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    assert (status, read("ProgramLog")) == (0, "")
    return read("PTX")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile_and_keep_subnormals(architecture):
    ptx = compile_with_nvrtc(architecture)
    assert sorted(re.findall(r"\.entry (\w+)", ptx)) == sorted(KERNELS)
    assert not re.findall(r"\b(?:add|sub|mul|div|fma|min|max)\S*\.ftz\S*", ptx)
    assert ".local" not in ptx  # Every thread would copy the whole Job.
