"""The profiles that an LMCache worker stores chunks with, and those that it can read them with."""

import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from . import _native
from ._errors import Error, InvalidArgumentError

PathName = str | os.PathLike[str]

_log = logging.getLogger("kvtrie.lmcache")


def _as_path(value: object, option: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InvalidArgumentError(f"{option} must be a path, not {value!r}")
    return Path(value)


class ChunkProfiles:
    """Any number of threads may share this."""

    def __init__(
        self, given: PathName | Mapping[str, PathName] | None, folder: PathName | None
    ) -> None:
        self._folder = None if folder is None else _as_path(folder, "profile_folder")
        if self._folder and not self._folder.is_dir():
            raise InvalidArgumentError(f"profile_folder must be a folder, and {folder} is none")
        # The key None stands for every model.
        paths: dict[str | None, PathName] = {}
        if isinstance(given, Mapping):
            paths.update(given.items())
        elif given is not None:
            paths[None] = given
        self._by_id: dict[str, _native.ChunkProfile] = {}
        self._by_model: dict[str | None, _native.ChunkProfile] = {}
        for model, path in paths.items():
            profile = _native.ChunkProfile(_as_path(path, "a profile"))
            self._by_model[model] = self._by_id.setdefault(profile.id, profile)
        # A file is known by its path, size and time, so that a miss does not read it again.
        self._ids_of_files: dict[tuple[Path, int, int], str | None] = {}
        self._lock = threading.Lock()

    def given(self) -> list[_native.ChunkProfile]:
        return list(self._by_model.values())

    def for_model(self, name: str) -> _native.ChunkProfile | None:
        return self._by_model.get(name) or self._by_model.get(None)

    def with_id(self, id: str) -> _native.ChunkProfile | None:
        """Returns a given profile or one in the folder, which may have come since the start."""
        if id not in self._by_id and self._folder:
            with self._lock:
                for path in sorted(self._folder.glob("*.kvp")):
                    if id not in self._by_id:
                        self._load_if_it_has(id, path)
        return self._by_id.get(id)

    def _load_if_it_has(self, id: str, path: Path) -> None:
        try:
            status = path.stat()
        except OSError:
            return
        file = (path, status.st_size, status.st_mtime_ns)
        if self._ids_of_files.get(file, id) != id:
            return
        try:
            profile = _native.ChunkProfile(path)
        except Error as error:
            _log.warning("kvtrie passes over a profile: %s", error)
            # A failure to read may pass, but damage stays until the file changes.
            if not isinstance(error, OSError):
                self._ids_of_files[file] = None
            return
        self._ids_of_files[file] = profile.id
        if profile.id == id:
            self._by_id[id] = profile
