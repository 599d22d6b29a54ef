"""Both decoders on the invalid vectors, and on further breaches of the same rules."""

import shutil
import subprocess
from pathlib import Path

import pytest
from decoding import by_product, by_reference, gguf
from generators.invalid import OTHERS, make_breach, rule_of
from generators.slots import Attention
from generators.waiver import waived
from generators.wire import u
from harness import PROGRAM, ask, run, write
from reference import Archive, Kind, Rejected, Rule
from vectors import INVALID, make_model

STATUSES = {Kind.DAMAGED: {3}, Kind.UNSUPPORTED: {4, 5}, Kind.OVER_A_LIMIT: {3, 4}}
# After these a rebuilt index, or the last commit record, still gives the session "a".
SURVIVABLE = ("node_", "root_depth", "limit_node", "limit_index", "slots_damaged", "file_short")


def reference_rejects(path, model, rule):
    with pytest.raises(Rejected) as caught:
        # Only an index that is rebuilt can leave a session in doubt.
        by_reference(path, gguf(model), salvage=rule is Rule.SESSION_DOUBTFUL)
    assert caught.value.rule is rule


def product_rejects(path, model, rule):
    """With a command that uses the part at fault."""
    if rule is Rule.PROFILE_FILE_MAGIC:
        words = ["pack", "new.kvt", write("text", b"text"), "--profile", path]
    elif path.suffix == ".kvp":
        words = ["inspect", path]
    else:
        words = ["verify", path, *(["--model", make_model(model, ".")] if model else [])]
    done = subprocess.run([PROGRAM, *words, "-t", "1"], capture_output=True, timeout=60)
    assert done.returncode in STATUSES[rule.kind], done
    assert done.stderr.splitlines()[-1].startswith(b"kvtrie: "), done


@pytest.mark.parametrize("vector", INVALID, ids=repr)
def test_the_reference_rejects_it_by_its_rule(vector):
    rule = Rule[vector.rule.upper()]
    reference_rejects(vector.path, vector.model, rule)
    assert rule.kind.value == vector.entry["kind"]


@pytest.mark.parametrize("vector", INVALID, ids=repr)
def test_the_product_rejects_it(vector):
    product_rejects(vector.path, vector.model, Rule[vector.rule.upper()])


@pytest.mark.parametrize("vector", [v for v in INVALID if v.entry["decodes_if_waived"]], ids=repr)
def test_nothing_else_is_wrong_with_it(vector):
    with waived(Rule[vector.rule.upper()]):
        assert by_reference(vector.path, gguf(vector.model))


@pytest.mark.parametrize("case", OTHERS)
def test_both_reject_another_breach(case):
    content, suffix, model = make_breach(case)
    path = write(Path("breach").with_suffix(suffix), content)
    reference_rejects(path, model, rule_of(case))
    product_rejects(path, model, rule_of(case))


@pytest.mark.parametrize("vector", [v for v in INVALID if v.rule.startswith(SURVIVABLE)], ids=repr)
def test_both_salvage_the_same_session(vector):
    assert by_reference(vector.path, salvage=True)["a"] == by_product(vector.path, "a")
    commits_in_doubt = vector.rule in ("slots_damaged", "file_short")
    assert Archive(vector.path.read_bytes(), salvage=True).incomplete == commits_in_doubt


def test_a_cycle_in_the_table_of_tokens_stops_pack_until_it_is_repaired():
    path = next(v.path for v in INVALID if v.rule == "token_edge_depth")
    archive = shutil.copy(path, "copy.kvt")
    slot = write("slot", b"qsgg" + u(32, 2, 3, 7, 8, 8) + Attention(range(3)).section())
    run("pack", archive, slot, status=3)
    report = ask("verify", archive, status=3)
    assert report["index_damaged"] and not report["damaged"]
    run("repair", archive, "-o", "saved.kvt")
    run("pack", "saved.kvt", slot)
    assert ask("verify", "saved.kvt")["ok"]
    assert by_product(Path("saved.kvt"), "a") == by_product(path, "a")
