"""--state-dir: a file for each commit, with a SHA-256 at its end.

Commits hold pickles, which run code when loaded. So only a folder and files that nobody else could have
written are accepted, and each is checked through the descriptor that is then used.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import stat
from collections.abc import Callable
from typing import BinaryIO

from ringreduce.elastic.layout import HEADER_BYTES, Damaged, Header
from ringreduce.elastic.vault import Vault
from ringreduce.errors import RingreduceError

_KEPT = 3
_DIGEST_BYTES = 32
_NAME = re.compile(r"commit-([0-9]{10,})")
_UNFINISHED = ".unfinished-commit-"


def _digest(header: Header, body: memoryview) -> bytes:
    digest = hashlib.sha256(header.pack())
    digest.update(body)
    return digest.digest()


def _check_private(descriptor: int, path: str) -> None:
    about = os.fstat(descriptor)
    if about.st_uid != os.geteuid():
        problem, cure = f"belongs to user {about.st_uid}", "copy it to a place of your own"
    elif about.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        problem, cure = "can be written by other users", "run `chmod go-w` on it"
    else:
        return
    raise RingreduceError(f"{path} {problem}, and loading a commit can run code. If you trust it, {cure}.")


class StateFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        os.makedirs(path, 0o700, exist_ok=True)
        self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        _check_private(self._folder, path)

    def claim(self) -> None:
        """Keep other jobs out for as long as this process lives."""
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RingreduceError(f"another job is using {self.path}. Give each job its own.") from None

    def _commits(self) -> list[tuple[int, str]]:
        """Newest first."""
        matches = map(_NAME.fullmatch, os.listdir(self._folder))
        return sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True)

    def _open(self, name: str, mode: str) -> BinaryIO:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._folder)

        return open(name, mode, opener=opener)  # type: ignore[return-value]

    def _rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self._folder, dst_dir_fd=self._folder)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def save(self, header: Header, body: memoryview) -> None:
        unfinished = _UNFINISHED + secrets.token_hex(8)
        try:
            with self._open(unfinished, "xb") as file:
                file.writelines((header.pack(), body, _digest(header, body)))
                file.flush()
                os.fsync(file.fileno())
            self._rename(unfinished, f"commit-{header.number:010}")
        finally:
            self._remove(unfinished)
        os.fsync(self._folder)  # Before an older commit goes.
        for name in [name for number, name in self._commits() if number <= header.number][_KEPT:]:
            self._remove(name)

    def load(self, vault: Vault, above: int, say: Callable[[str], None]) -> int:
        """Put the newest whole commit with a number `above` into the vault. Count those passed over."""
        for name in os.listdir(self._folder):
            if name.startswith(_UNFINISHED):
                self._remove(name)
        damaged: list[str] = []
        for name in (name for number, name in self._commits() if number > above):
            path = os.path.join(self.path, name)
            try:
                self._read(name, path, vault)
            except Damaged as damage:
                say(f"{path} is passed over, because {damage}.")
                damaged.append(name)
                continue
            for each in damaged:  # Only now: if all are damaged, the next start must see that too.
                self._rename(each, f"{each}.damaged")
            break
        return len(damaged)

    def _read(self, name: str, path: str, vault: Vault) -> None:
        if not stat.S_ISREG(os.lstat(name, dir_fd=self._folder).st_mode):
            raise RingreduceError(f"{path} is not a plain file. Put a copy of the commit in its place.")
        with self._open(name, "rb") as file:
            _check_private(file.fileno(), path)
            try:
                header = Header.unpack(file.read(HEADER_BYTES))
            except RingreduceError as error:
                raise RingreduceError(f"{path}: {error}") from None
            size, expected = os.fstat(file.fileno()).st_size, HEADER_BYTES + header.length + _DIGEST_BYTES
            if size != expected:
                raise Damaged(f"it has {size} bytes in place of {expected}")

            def fill(body: memoryview) -> None:
                file.readinto(body)  # type: ignore[attr-defined]
                if file.read() != _digest(header, body):
                    raise Damaged("its checksum is wrong")

            vault.store(header, fill)
