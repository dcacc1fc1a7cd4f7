"""The `ringreduce` command. Each subcommand imports what it needs only when it runs."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ringreduce import settings
from ringreduce.diagnostics.bench import options as bench_options
from ringreduce.errors import RingreduceError
from ringreduce.version import __version__


def _doctor(options: argparse.Namespace) -> int:
    from ringreduce.diagnostics.doctor.examination import Examination

    return Examination(
        options.json, options.output, settings.SECONDS.parse("--timeout", options.timeout)
    ).run()


def _bench(options: argparse.Namespace) -> int:
    wanted = bench_options.read(options)
    from ringreduce.diagnostics.bench import command

    return command.run(wanted, options.arguments)


def _report(options: argparse.Namespace) -> int:
    from ringreduce.diagnostics.report import command

    return command.run(options.trace, options.output)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ringreduce", epilog="Jobs are started with ringrun.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "Examine this host, or under ringrun a job's hosts, and try every transport."
    doctor = commands.add_parser("doctor", help=about, description=about)
    doctor.add_argument("--json", action="store_true", help="report as one JSON object")
    doctor.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the report there")
    doctor.add_argument("--timeout", default="30", metavar="SECONDS", help="for each check (default: 30)")
    doctor.set_defaults(run=_doctor)

    about = "Time and check the collectives on this host, or under ringrun on a job's hosts."
    bench = commands.add_parser("bench", help=about, description=about, allow_abbrev=False)
    bench_options.declare(bench)
    bench.set_defaults(run=_bench)

    about = "Say where a timeline's time went, and write a page with plots."
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument("trace", type=Path, metavar="TRACE", help="a file from --timeline-filename")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="the page (default: beside TRACE)")
    report.set_defaults(run=_report)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser().parse_args(arguments, argparse.Namespace(arguments=arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the terminal's encoding.
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except (RingreduceError, ValueError) as error:  # The second is a bad setting.
        print(f"ringreduce: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As after `| head`. Python would otherwise complain once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
