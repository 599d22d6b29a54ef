import functools

import zstandard

from rivals.base import Rival


def rivals(element: str) -> list[Rival]:
    return [
        Rival(
            f"zstd -{level}",
            functools.partial(zstandard.compress, level=level),
            zstandard.decompress,
            sampled=level == 19,
        )
        for level in (3, 19)
    ]
