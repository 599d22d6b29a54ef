"""Counts the modes of the format that the decoder meets, so that tests can tell what is covered."""

from collections import Counter

met: Counter[tuple[str, object]] = Counter()


def meet(subject: str, mode: object) -> None:
    met[subject, mode] += 1
