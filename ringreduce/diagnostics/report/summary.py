"""The sentences and tables that the text and the page share. All of it is plain, printable text."""

from __future__ import annotations

from collections.abc import Iterator

from ringreduce.diagnostics.report.analysis import NEGOTIATION, OWN_WORK, TRANSFER, USES, WAITING, Analysis
from ringreduce.diagnostics.words import amount, columns, duration
from ringreduce.errors import name_hosts, name_ranks, printable

_MOST_RANKS = 16
_MOST_OPERATIONS = 10
_LONGEST_NAME = 60


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _name(text: str) -> str:
    """Names that are too long differ at the end more often than in the middle."""
    text, half = printable(text), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 3]}...{text[-half:]}"


class Summary:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self._trace, self._accounts = analysis, analysis.trace, analysis.accounts
        by_delay = sorted(self._accounts, key=lambda rank: -self._accounts[rank].delay_caused)
        self.shown = sorted(by_delay[:_MOST_RANKS])
        hosts = {self._trace.ranks[rank].host for rank in self._accounts}
        self.headline = (
            f"{_count(len(self._accounts), 'rank')} on {_count(len(hosts), 'host')}, "
            f"{duration(analysis.seconds)} from the first collective to the last"
        )
        self.answers = {
            "Where the time went": self._time(),
            "Straggler": self._straggler(),
            "Hidden communication": self._hidden(),
        }
        self.notes = list(self._notes())

    def text(self) -> Iterator[str]:
        yield self.headline
        for question, answer in self.answers.items():
            yield f"{question}: {answer}"
        for table in (self.ranks(), self.operations()):
            yield ""
            yield from columns(table)
        if self.notes:
            yield from ["", *self.notes]

    def ranks(self) -> list[list[str]]:
        rows = [["rank", *USES, "hidden", "delayed others"]]
        for rank in self.shown:
            account = self._accounts[rank]
            shares = [f"{use / (account.uses.sum() or 1):.1%}" for use in account.uses]
            hidden = f"{account.hidden / account.transferring:.0%}" if account.transferring else "-"
            rows.append([f"{rank} on {self._host(rank)}", *shares, hidden, duration(account.delay_caused)])
        return rows

    def operations(self) -> list[list[str]]:
        """Those that cost most, with each figure for the average rank."""
        ranks = len(self._accounts)
        costliest = sorted(
            self._trace.operations.items(), key=lambda item: (-item[1].blocked, -item[1].transfer)
        )
        return [["operation", "from", "calls", "data", "transfer", "blocked"]] + [
            [
                _name(title),
                _name(each.site),
                f"{each.calls / ranks:.1f}".removesuffix(".0"),
                amount(each.size / ranks) if each.size else "-",
                duration(each.transfer / ranks / 1e6),
                duration(each.blocked / ranks / 1e6),
            ]
            for title, each in costliest[:_MOST_OPERATIONS]
        ]

    def _host(self, rank: int) -> str:
        return _name(self._trace.ranks[rank].host)

    def _time(self) -> str:
        uses = (OWN_WORK, WAITING, TRANSFER, NEGOTIATION)
        return ", ".join(f"{self.analysis.share(use):.0%} {USES[use]}" for use in uses) + "."

    def _straggler(self) -> str:
        late = self.analysis.stragglers
        if not late:
            if self.analysis.share(WAITING) > 0.1:
                return "none. The ranks take turns at being late: even out their batches, or their cores."
            return "none."
        delay = sum(self._accounts[rank].delay_caused for rank in late)
        last = sum(self._accounts[rank].times_last for rank in late)
        hosts = name_hosts(map(self._host, late))
        it, its = ("it", "its") if len(late) == 1 else ("them", "their")
        return (
            f"{name_ranks(late)} on {hosts}, last in {last:,} of {self.analysis.shared_calls:,} calls. The "
            f"others waited {duration(delay)} for {it}, {delay / self.analysis.seconds:.0%} of the time. "
            f"Look at {its} data loading, {its} extra work and what else runs there."
        )

    def _hidden(self) -> str:
        moving = sum(account.transferring for account in self._accounts.values())
        hidden = sum(account.hidden for account in self._accounts.values())
        if not moving:
            return "nothing was transferred."
        each = duration(moving / len(self._accounts))
        return f"{hidden / moving:.0%} of the {each} of transfer ran behind the ranks' own work."

    def _notes(self) -> Iterator[str]:
        trace = self._trace
        unfinished: dict[tuple[str, str], set[int]] = {}
        for number, rank in trace.ranks.items():
            for (title, _), site in rank.pending.items():
                unfinished.setdefault((title, site), set()).add(number)
        for (title, site), ranks in list(unfinished.items())[:_MOST_OPERATIONS]:
            yield f"Unfinished at the end: {_name(title)} on {name_ranks(ranks)}, from {_name(site)}."
        for title in [title for title, each in trace.operations.items() if each.failures][:_MOST_OPERATIONS]:
            yield f"Failed: {_name(title)}, from {_name(trace.operations[title].site)}."
        if missing := set(range(trace.size)) - self._accounts.keys():
            yield f"There is no collective of {name_ranks(missing)}. Call start_timeline() on every rank."
        if lossy := [number for number, rank in trace.ranks.items() if rank.dropped]:
            yield (
                f"Events of {name_ranks(lossy)} were dropped, and their time counts as own work. "
                "Write to a faster disk, or record fewer steps."
            )
        if not trace.whole:
            yield "The file breaks off in the middle of a write."
        if error := max(rank.clock_error for rank in trace.ranks.values()):
            yield f"The hosts' clocks were aligned to within {duration(error / 1e6)}."
        if len(self.shown) < len(self._accounts):
            yield f"Only the {len(self.shown)} ranks that delayed others most are listed."
