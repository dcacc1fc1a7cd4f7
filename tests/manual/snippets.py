"""The manual's Python snippets."""

import re

from tests.support.launch import ROOT

PAGES = {
    path.stem: path
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
    if "```python" in path.read_text()
}


def run(page, namespace):
    """Runs one page's snippets, and yields after each. Tracebacks give the page's own line numbers."""
    text = PAGES[page].read_text()
    for match in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        padding = "\n" * text.count("\n", 0, match.start(1))
        exec(compile(padding + match[1], PAGES[page], "exec"), namespace)
        yield
