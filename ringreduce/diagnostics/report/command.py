"""The subcommand itself."""

from __future__ import annotations

from pathlib import Path

from ringreduce.diagnostics.report import page
from ringreduce.diagnostics.report.analysis import Analysis
from ringreduce.diagnostics.report.summary import Summary
from ringreduce.diagnostics.report.trace import Trace
from ringreduce.errors import RingreduceError


def run(trace: Path, output: Path | None) -> int:
    summary = Summary(Analysis(Trace(trace)))
    output = output or trace.with_name(f"{trace.name.removesuffix('.json')}.html")
    if output.exists() and output.samefile(trace):
        raise RingreduceError(f"the page would replace the trace {trace}. Give --output another file.")
    try:
        output.write_text(page.render(summary, trace.name), encoding="utf-8")
    except OSError as error:
        raise RingreduceError(
            f"cannot write {output}: {error.strerror}. Give --output another file."
        ) from None
    print(*summary.text(), "", f"The plots are in {output}", sep="\n")
    return 0
