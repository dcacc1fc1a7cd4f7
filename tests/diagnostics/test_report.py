"""The report, on recorded traces and on ones whose answers are known exactly."""

import re
from html.parser import HTMLParser

import pytest

from ringreduce.__main__ import main
from ringreduce.coordinator.signature import Signature, TensorType
from ringreduce.diagnostics.report.analysis import Analysis
from ringreduce.diagnostics.report.trace import Trace
from ringreduce.timeline.encoder import Encoder
from ringreduce.timeline.trace_file import TraceFile
from tests.diagnostics.tools import STEPS, names, read, record, succeeds

NAME = '<script>alert(1)"&amp;\x1b[2J\n\u202e\udcff]'
SIGNATURE = Signature("allreduce", (TensorType("float32", (8,), "cpu"),))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def write(path, arrivals, blocked_from=0):
    """Steps of 100 ms. Once the last rank has come, negotiation takes 2 ms and the transfer 20 ms."""
    file, size = TraceFile(str(path)), len(arrivals[0])
    for rank in range(size):
        records = []
        for step, came in enumerate(arrivals):
            times = came[rank], max(came) + 2, max(came) + 22, max(came[rank], blocked_from)
            submitted, agreed, ended, blocked = ((100 * step + time) * 10**6 for time in times)
            subject = "x", SIGNATURE, None
            batch = (range(size), step, submitted, agreed), 0, subject, 1, agreed
            records += [("tensor", subject, submitted, ended, batch, 0), ("blocked", subject, blocked, ended)]
        for piece in Encoder(rank, size, f"host{rank // 2}").pieces(records, 0):
            file.write(piece)
    file.close()
    return path


def report(capsys, *arguments):
    status = main(["report", *map(str, arguments)])
    return status, "".join(capsys.readouterr())


def test_a_planted_straggler_is_found_and_names_stay_text(tmp_path, capsys):
    trace = tmp_path / "<b>.json"
    succeeds(record(trace, 3, f"{STEPS}hvd.allreduce(np.ones(1), name={NAME!a})"))
    assert names(read(trace), 2)[-1] == f"allreduce {NAME}"
    status, said = report(capsys, trace)
    assert status == 0 and re.search(r"Straggler: rank 1 on \S+, last in (7|8|9|10|11) of 11 calls", said)
    page = Page(tmp_path / "<b>.html")
    assert all(line.isprintable() for line in said.split("\n"))
    for text in (said, *[text for text in page.texts if "alert" in text]):
        assert "<script>alert(1)" in text and r'"&amp;\x1b[2J\n\u202e\udcff]' in text
    assert sum("alert" in text for text in page.texts) == 1
    assert "svg" in page.tags and not {"script", "b", "link", "img"} & page.tags
    assert not {"src", "href"} & page.attributes


def test_time_is_accounted_for_exactly(tmp_path):
    analysis = Analysis(Trace(write(tmp_path / "t", [(0, 0, 30)] * 10)))
    assert analysis.seconds == pytest.approx(0.952)
    assert analysis.accounts[0].uses == pytest.approx([9 * 0.048, 0.3, 0.2, 0.02])
    assert analysis.accounts[2].uses == pytest.approx([9 * 0.078, 0, 0.2, 0.02])
    assert [each.delay_caused for each in analysis.accounts.values()] == pytest.approx([0, 0, 0.3])
    assert analysis.accounts[0].course.sum(axis=1) == pytest.approx(1)
    assert analysis.accounts[0].hidden == 0


def test_transfers_behind_a_ranks_work_are_hidden(tmp_path, capsys):
    _, said = report(capsys, write(tmp_path / "t", [(0, 10)] * 10, blocked_from=27))
    assert "Hidden communication: 75% of the 200 ms" in said
    assert "Straggler: none." in said, "rank 1 is late, but nobody waits for it"


@pytest.mark.parametrize(
    ("arrivals", "verdict"),
    [
        ([(0, 0, 0, 1)] * 4, "none.\n"),
        ([(30, 0, 0), (0, 30, 0), (0, 0, 30)] * 2, "none. The ranks take turns"),
        ([(0, 0, 30, 31), (0, 0, 31, 30)] * 2, "ranks 2-3 on host1, last in 4 of 4"),
        ([(0,) * 99 + (30,)] * 2, "rank 99 on host49"),
        ([(0,)] * 2, "none.\n"),
    ],
)
def test_who_is_blamed(tmp_path, capsys, arrivals, verdict):
    assert f"Straggler: {verdict}" in report(capsys, write(tmp_path / "t", arrivals))[1]


def test_a_torn_file_gives_what_it_has(tmp_path, capsys):
    path = write(tmp_path / "t", [(0, 30)] * 10)
    path.write_bytes(path.read_bytes()[:-500])
    status, said = report(capsys, path)
    assert status == 0 and "Straggler: rank 1" in said and "breaks off" in said


def test_bad_input_is_refused_in_words(tmp_path, capsys):
    good = write(tmp_path / "good", [(0, 0)])
    (tmp_path / "other").write_bytes(b"\x00\xff{}")
    (tmp_path / "damaged").write_bytes(good.read_bytes().replace(b'"ts":', b'"when":'))
    TraceFile(str(tmp_path / "empty")).close()
    for arguments, words in [
        ([tmp_path / "missing"], "cannot read"),
        ([tmp_path / "other"], "is not a timeline"),
        ([tmp_path / "damaged"], "is damaged"),
        ([tmp_path / "empty"], "holds no collective"),
        ([good, "-o", good], "would replace the trace"),
        ([good, "-o", tmp_path / "missing/page.html"], "cannot write"),
    ]:
        status, said = report(capsys, *arguments)
        assert status == 1 and words in said
