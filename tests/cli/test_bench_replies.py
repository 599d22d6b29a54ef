"""How the benchmark tells a wrong reply from a near tie."""

import math

import pytest
from swap_reference import Expected


def expected(*steps: dict[str, float]) -> Expected:
    """Each step has its candidates' log-probabilities, the chosen one first. "" ends a reply."""
    rows = [
        [{"id": text, "bytes": list(text.encode()), "logprob": odds} for text, odds in step.items()]
        for step in steps
    ]
    text = "".join(next(iter(step)) for step in steps)
    return Expected(text, [row[0] | {"top_logprobs": row} for row in rows])


REPLY = expected({"The": -0.1, "A": -3.1}, {" cat": -1, " dog": -1.25, "": -2}, {"": -1, "s": -1.5})


@pytest.mark.parametrize(
    ("text", "lead"),
    [
        ("A cat", 3),
        ("The dog ran", 0.25),
        ("The", 1),
        ("The cats", 0.5),
        ("The cow", math.inf),
        ("", math.inf),
    ],
)
def test_lead_is_taken_where_the_replies_part(text: str, lead: float) -> None:
    assert REPLY.lead_over(text) == pytest.approx(lead)


def test_a_token_that_begins_another_is_told_from_it() -> None:
    reply = expected({" a": -1, " and": -1.25, " ": -1.1}, {" cat": -1})
    assert reply.lead_over(" and so") == pytest.approx(0.25)
    assert reply.lead_over(" a cow") == math.inf


def test_noise_is_not_measured_after_the_replies_part() -> None:
    other = expected({"The": -0.2}, {" dog": -1, " cat": -1.1}, {"": -9})
    assert REPLY.distance(other) == pytest.approx(0.25)
