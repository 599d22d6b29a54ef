"""An archive in object storage, which is read through fsspec.

An open archive is one version of the object. Its index says where the blocks of that version lie,
so no byte of a later version may be read.
"""

from collections.abc import Callable, Mapping
from typing import Any

from . import _native
from ._errors import ArchiveIOError, optional

# Whichever of these a file system reports tell one version of an object from the next.
_VERSION_FIELDS = (
    *("size", "ETag", "etag", "VersionId", "generation", "ino"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "created"),
)


def _version_of(system: Any, path: str) -> dict[str, Any]:
    """Asks the server, as a listing that fsspec remembers may be out of date."""
    system.invalidate_cache(path)
    found = system.info(path)
    return {field: found[field] for field in _VERSION_FIELDS if found.get(field) is not None}


def _pinned_to(system: Any, etag: str | None) -> Any:
    """Returns a file system whose reads fail for any other ETag, or None if there is no such."""
    if not etag or not hasattr(system, "s3_additional_kwargs"):
        return None
    condition = {**system.s3_additional_kwargs, "IfMatch": etag}
    options = {**system.storage_options, "s3_additional_kwargs": condition}
    return type(system)(*system.storage_args, **options | {"skip_instance_cache": True})


def _fetcher(
    system: Any, path: str, version: dict[str, Any], shown: str
) -> Callable[[int, int], bytes]:
    """Returns a function that reads a range of that version, or raises."""
    pinned = _pinned_to(system, version.get("ETag"))

    def check_version() -> None:
        if _version_of(system, path) != version:
            raise ArchiveIOError(
                f"{shown} has changed since it was opened; open it again to read the new version"
            )

    def fetch(start: int, end: int) -> bytes:
        try:
            data = bytes((pinned or system).cat_file(path, start=start, end=end))
        except Exception:
            check_version()
            raise
        # S3 tests the condition itself. Any other server is asked after each read.
        if pinned is None:
            check_version()
        return data

    return fetch


def open_remote(
    name: str, threads: int, storage_options: Mapping[str, Any] | None
) -> tuple[_native.Store, str]:
    """Returns the store, and the name that messages may show for it."""
    system, path = optional("fsspec.core", "opening a URL").url_to_fs(
        name, **(storage_options or {})
    )
    # The rest of a URL may hold a password or a signature.
    shown = f"{name.partition('://')[0]}://.../{name.partition('?')[0].rpartition('/')[2]}"
    version = _version_of(system, path)
    if "size" not in version:
        raise ArchiveIOError(f"the server of {shown} does not tell its size")
    fetch = _fetcher(system, path, version, shown)
    return _native.Store(shown, version["size"], fetch, threads), shown
