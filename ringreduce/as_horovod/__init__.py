"""Makes `import horovod` mean ringreduce, in one job and nowhere else."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

WANTED = "RINGRUN_AS_HOROVOD"  # Tells each host, where ringreduce may lie at another path.


def python_path(environ: Mapping[str, str]) -> str:
    """The PYTHONPATH that does it. Every Python process that a rank starts inherits it."""
    return os.pathsep.join(filter(None, [str(Path(__file__).with_name("path")), environ.get("PYTHONPATH")]))
