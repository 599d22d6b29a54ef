"""How much of the disk a running proxy takes, for the benchmark and the tests alike."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path


def allocated_bytes(archive: Path, pid: int) -> int:
    """Counts the archive, any copy of it, the slot files, and the files that have no name yet."""
    folder, sizes = archive.resolve().parent, {}
    paths = [*folder.glob(archive.name + "*"), *folder.glob("slots/*")]
    for path in (*paths, *Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if path.resolve().is_relative_to(folder) and path.resolve().suffix != ".log":
                sizes[path.stat().st_ino] = 512 * path.stat().st_blocks
    return sum(sizes.values())


@contextlib.contextmanager
def sizes_seen(archive: Path, pid: int, interval_seconds: float) -> Iterator[list[int]]:
    """Yields a list that gains the sizes which are seen."""
    sizes: list[int] = []
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(interval_seconds):
            # The proxy is stopped, so that the sizes are of one moment.
            os.kill(pid, signal.SIGSTOP)
            try:
                sizes.append(allocated_bytes(archive, pid))
            finally:
                os.kill(pid, signal.SIGCONT)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        is_done.set()
        watcher.join()
