"""An archive in object storage, which is read through fsspec."""

from collections.abc import Mapping
from typing import Any

from . import _native
from ._errors import optional


def open_remote(
    name: str, threads: int, storage_options: Mapping[str, Any] | None
) -> tuple[_native.Store, str]:
    """Returns the store, and the name that messages may show for it."""
    system, inner = optional("fsspec.core", "opening a URL").url_to_fs(
        name, **(storage_options or {})
    )

    def fetch(start: int, end: int) -> bytes:
        return bytes(system.cat_file(inner, start=start, end=end))

    # The rest of a URL may hold a password or a signature.
    shown = f"{name.partition('://')[0]}://.../{name.partition('?')[0].rpartition('/')[2]}"
    return _native.Store(shown, system.size(inner), fetch, threads), shown
