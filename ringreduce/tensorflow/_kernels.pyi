"""The C++ in csrc/tensorflow/. What fails to find or register something raises RuntimeError."""

from collections.abc import Callable, Sequence

class Call:
    """One run of an op. Its memory is valid until `finish`."""

    spec: str
    node: str
    iteration: int
    compiled: bool  # By XLA, which numbers dtypes differently and cannot wait for a later `finish`.
    layout: bytes  # For each input, as int64: dtype, number of dimensions, dimensions.
    sources: list[int]
    targets: list[int]  # Only where each result is shaped like its input. It may be the input's memory.

    def allocate(self, index: int, shape: Sequence[int]) -> int:
        """The address of a result, or 0 if XLA has compiled it with another shape."""
    def finish(self, code: int, message: str) -> None:
        """From the handler, or later from any thread."""

def set_handler(handler: Callable[[Call], None]) -> None: ...
def open_tensorflow(library: str, done_is_on_stack: bool) -> None: ...
def register_op(name: str, same_shape: bool) -> None: ...
def register_with_xla(library: str, target: str) -> None: ...
