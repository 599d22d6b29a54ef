"""Tables go to the terminal, and to the sections of a page that the next run replaces."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from timing import machine

Table = Sequence[Sequence[str]]
HEAD = "# Results\n\nThe benchmark writes this page, by [this method](benchmarks.md).\n"


@dataclass
class Report:
    folder: Path
    lines: list[str] = field(default_factory=list)

    def text(self, text: str) -> None:
        print(f"\n{text}", flush=True)
        self.lines.append(text)

    def table(self, title: str, rows: Table) -> None:
        self.text(title)
        ruled = (rows[0], ["---"] * len(rows[0]), *rows[1:])
        self.text("\n".join("| " + " | ".join(row) + " |" for row in ruled))

    def close_part(self, name: str) -> None:
        page = self.folder / "results.md"
        old = page.read_text() if page.exists() else ""
        parts = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", old, re.MULTILINE))
        parts[name] = "\n\n".join([f"{machine()}.", *self.lines])
        self.lines = []
        page.write_text(HEAD + "".join(f"\n## {k}\n\n{v.strip()}\n" for k, v in parts.items()))
