"""The manual's snippets run, its links lead somewhere, and its reference is up to date."""

import re
import sys

import pytest

from tests.manual import snippets
from tests.support.launch import ROOT, launch, ringrun, run_checks


def test_the_snippets_that_run_in_ranks():
    run_checks(2, "tests/manual")


def test_the_snippet_that_starts_ranks():
    assert list(snippets.run("launching", {"__name__": "__main__"}))


@pytest.mark.parametrize("example", ["elastic_torch.py", "elastic_keras.py"])
def test_the_elastic_examples_learn(example):
    job = ringrun(2, f"examples/{example}", timeout=240)
    assert job.returncode == 0, job.stdout
    assert float(re.findall(r"accuracy ([\d.]+)%", job.stdout)[-1]) > 90


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py") if "gpu" not in path.parts)
    assert not [path.name for path in ROOT.glob("examples/*.py") if path.name not in tests]


def test_links_lead_somewhere():
    broken = []
    for page in ROOT.glob("*.md"), ROOT.glob("docs/*.md"):
        for path in page:
            for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
                file = path.parent / (target or path.name)
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor and file.exists() else []
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                if not file.exists() or (anchor and anchor not in anchors):
                    broken.append(f"{path.name}: {target}#{anchor}")
    assert not broken


def test_the_reference_is_up_to_date():
    code = "from docs.reference import PAGE, page; assert PAGE.read_text() == page(), 'run make reference'"
    done = launch([sys.executable, "-c", code], timeout=180)
    assert done.returncode == 0, done.stdout
