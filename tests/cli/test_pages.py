"""`inspect --html`, and shell completion."""

import html.parser
import re
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, STATES, ask, refused, run, slot, write


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_loads_nothing_and_names_stay_text():
    name = "<img src=x onerror=\"alert('&amp;')\"><script>\x1b"
    run("pack", "a.kvt", write("long", slot(700)), "--name", name)
    run("pack", "a.kvt", write("short", slot(300)), STATES / "tokens.tsv")
    run("inspect", "a.kvt", "--html", "page.html")
    page = Page("page.html")
    assert not page.tags & {"img", "script", "link", "a"} and not page.attributes & {
        "src",
        "href",
        "onerror",
    }
    assert name[:-1] in page.text and "\x1b" not in page.text and "opaque bytes" in page.text
    bits = [float(found) for found in re.findall(r"layer \d, [KV]: ([\d.]+) bits", page.text)]
    rows = ask("inspect", "a.kvt")["bytes"]["rows"]
    assert len(bits) == 4 and sum(bits) / 4 == pytest.approx(8 * rows / (700 * 4 * 64), rel=0.02)
    assert "--force" in refused("inspect", "a.kvt", "--html", "page.html", status=2)
    assert "pack it first" in refused("inspect", "long", "--html", "other.html", status=2)


def test_bash_completes_commands_flags_and_choices():
    def offered(*words):
        script = 'source <("$0" completion bash); COMP_WORDS=(kvtrie "$@"); COMP_CWORD=$#'
        script += '; _kvtrie || :; echo "${COMPREPLY[@]}"'
        return subprocess.run(
            ["bash", "-ec", script, PROGRAM, *words], capture_output=True, check=True, text=True
        ).stdout.split()

    assert offered("re") == ["resume", "remove", "repair"]
    assert offered("serve", "a.kvt", "--sl") == ["--slot-dir"]
    assert offered("unpack", "--as", "gg") == ["ggsq2", "ggsq3", "ggsq4"]
    assert offered("pack", "") == []
    assert b"-l transpose-v -x -a 'off on'" in run("completion", "fish").stdout
    assert "bash, zsh or fish" in refused("completion", "cmd", status=2)
