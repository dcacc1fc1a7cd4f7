"""What the cells share and what outlives a run: Pythons, tools, and the builds of this source."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.install.user import Failure, Shell, hand_over

ROOT = Path(__file__).parents[2]
BUILT_FROM = ("ringreduce/", "csrc/", "setup.py", "pyproject.toml", "MANIFEST.in")


def source_files() -> list[str]:
    """What a commit of the working tree would hold."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sorted(name for name in names if (ROOT / name).is_file())


def copy(names: list[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    hand_over(folder, *folder.rglob("*"))


def find_python(shell: Shell, version: str) -> Path:
    own = shell.cache / f"python-{version}"
    for place in own / "bin/python", shutil.which(f"python{version}"):
        # One in root's home is of no use, nor one that cannot build extensions.
        probe = "import ensurepip, os, sysconfig; os.stat(sysconfig.get_path('include') + '/Python.h')"
        if place and shell.succeeds(place, "-c", probe):
            return Path(place)
    if not (micromamba := shutil.which("micromamba")):
        raise Failure(f"Put python{version} with its headers and venv module on PATH, or else micromamba.")
    shell(micromamba, "create", "--yes", "--prefix", own, "--channel", "conda-forge", f"python={version}")
    return own / "bin/python"


@dataclass(frozen=True)
class Supplies:
    pythons: dict[str, Path]
    tools: Path  # Holds pip and uv. Only uv can put gigabytes of PyTorch into an environment in seconds.
    builds: Path  # Named after the source, so that pip's cache of built wheels is never stale.

    @classmethod
    def gather(cls, shell: Shell, versions: list[str]) -> Supplies:
        pythons = {version: find_python(shell, version) for version in versions}
        tools = shell.cache / "tools/bin"
        if not (tools / "uv").exists():
            shell(pythons[versions[0]], "-m", "venv", tools.parent)
            shell(tools / "pip", "install", "--upgrade", "pip", "build", "uv")

        names, digest = source_files(), hashlib.sha256()
        for name in names:
            if name.startswith(BUILT_FROM):
                digest.update(name.encode() + (ROOT / name).read_bytes())
        supplies = cls(pythons, tools, shell.cache / f"source-{digest.hexdigest()[:12]}")
        if not any(supplies.builds.glob("*.tar.gz")):
            for old in shell.cache.glob("source-*"):
                shutil.rmtree(old)
            supplies._commit_and_pack(shell, names)
        return supplies

    def _commit_and_pack(self, shell: Shell, names: list[str]) -> None:
        copy(names, self.repository)
        hand_over(self.builds)
        git = ["git", "-C", self.repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in ["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message", "Test"]:
            shell(*git, *arguments)
        shell(self.tools / "python", "-m", "build", "--sdist", "--outdir", self.builds, self.repository)

    @property
    def repository(self) -> Path:
        return self.builds / "repository"

    @property
    def sdist(self) -> Path:
        (found,) = self.builds.glob("*.tar.gz")
        return found

    @property
    def wheels(self) -> Path:
        return self.builds / "wheels"

    def wheel(self, version: str) -> Path | None:
        return next(self.wheels.glob(f"*-cp{version.replace('.', '')}-*.whl"), None)
