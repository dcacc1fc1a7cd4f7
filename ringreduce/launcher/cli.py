"""The `ringrun` command."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Sequence

from ringreduce.launcher import environment, flags, plan
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.launch import launch


def _prepare_descriptors(count: int) -> None:
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # A standard stream was closed, and its number must not go to one of our channels.
    os.close(descriptor)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = flags.parse(sys.argv[1:] if arguments is None else arguments)
        if options.check_build:
            from ringreduce.diagnostics.doctor import software  # A job starts sooner without it.

            print(*software.short_form(), sep="\n")
            return 0
        for note in flags.notes(options, os.environ):
            print(f"ringrun: {note}", file=sys.stderr)
        os.environ["PATH"] = environment.with_own_python(os.environ.get("PATH", os.defpath))
        wanted = plan.make(options)
        if options.dry_run:
            print(*wanted.describe(), sep="\n")
            return 0
        if wanted.elastic:
            from ringreduce.launcher.elastic import launch as elastic

            _prepare_descriptors(4096 + 8 * wanted.size)  # It may grow.
            return elastic.launch(wanted, wanted.elastic)
        _prepare_descriptors(256 + 8 * wanted.size)
        return launch(wanted)
    except LaunchError as error:
        print(f"ringrun: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
