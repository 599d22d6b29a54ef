"""The spec's MUSTs and limits, the reference's rules and the invalid vectors go one to one."""

import re
import sys

from reference import Kind, Rule
from vectors import FOLDER, INVALID

FORMAT = (FOLDER.parent / "format.md").read_text()
SPEC = " ".join((FORMAT + (FOLDER.parent / "model.md").read_text()).split())
LIMITS = {rule for rule in Rule if rule.kind is Kind.OVER_A_LIMIT} - {Rule.LIMIT_FILE_BY_DEFAULT}


def test_each_rule_has_one_vector_of_its_name():
    assert sorted(vector.rule for vector in INVALID) == sorted(rule.name.lower() for rule in Rule)
    assert all(vector.name == vector.rule for vector in INVALID)


def test_each_rule_quotes_the_spec():
    assert [rule for rule in Rule if rule.value not in SPEC] == []


def test_each_must_is_in_a_rules_quotation():
    quoted = {SPEC.index("MUST marks")}
    for rule in set(Rule) - LIMITS:
        for match in re.finditer(re.escape(rule.value), SPEC):
            quoted.update(range(*match.span()))
    musts = [match.start() for match in re.finditer("MUST", SPEC)]
    assert [SPEC[at - 40 : at + 40] for at in musts if at not in quoted] == []


def test_each_limit_is_a_rule():
    table = FORMAT.partition("## Limits")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (.+?) \|", table, re.MULTILINE)[2:]
    assert {name for cell in cells for name in cell.split("; ")} == {rule.value for rule in LIMITS}


def test_the_reference_imports_nothing_of_the_product():
    source = "".join(path.read_text() for path in (FOLDER.parent / "reference").glob("*.py"))
    imported = set(re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"numpy", "xxhash", "zstandard"}
