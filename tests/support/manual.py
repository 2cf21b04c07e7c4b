"""The examples in the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def shows(output, expected):
    """Each expected line is a line of the output, in order. Spacing is free, and `…` stands for any text."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = [".*".join(map(re.escape, " ".join(line.split()).split("…"))) for line in expected if line != "…"]
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)
