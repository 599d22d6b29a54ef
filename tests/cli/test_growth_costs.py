"""What only the built program shows of the costs of housekeeping."""

import os
import subprocess
from pathlib import Path

from harness import PROGRAM, ask, run, slot, write


def bytes_read_by(*words):
    process = subprocess.Popen([PROGRAM, *map(str, words)], stdout=subprocess.DEVNULL)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    count = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
    assert process.wait() == 0
    return count


def test_verify_reads_a_block_once_however_many_near_copies_need_it():
    original = bytearray(slot(2048, width=256))
    run("pack", "a.kvt", write("first", original))
    for copy in range(1, 5):
        changed = original.copy()
        # One bit changes in the first row of the last V, and one in every row after it.
        for row in range(1, 2049):
            changed[-512 * row + 2 * copy] ^= 1
        run("pack", "a.kvt", write(f"copy{copy}", changed))
    size = os.path.getsize("a.kvt")
    assert size < 2 * len(original)
    assert bytes_read_by("verify", "a.kvt") - bytes_read_by("list", "a.kvt") < 1.2 * size


def test_the_trie_is_not_charged_for_a_profile():
    run("train", "-o", "p.kvp", write("sample", slot(3000, 1)))
    run("pack", "a.kvt", write("chat", slot(20)), "--profile", "p.kvp")
    totals = ask("inspect", "a.kvt")
    assert totals["profile_bytes"] > 0
    drawn = sum(edge["bytes"] for edge in totals["trie"])
    assert drawn == totals["bytes"]["rows"] + totals["bytes"]["tokens"]
