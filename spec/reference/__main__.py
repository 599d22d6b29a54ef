"""python -m reference ARCHIVE FOLDER [--model GGUF] [--salvage]"""

import argparse
import os
import sys
from pathlib import Path

from . import Archive, Decoder, Gguf, Kind, Rejected
from .index import Table
from .sessions import Session

STATUS = {Kind.DAMAGED: 3, Kind.UNSUPPORTED: 4, Kind.OVER_A_LIMIT: 4}


def report(archive: Path, error: Rejected | OSError) -> int:
    print(f"{archive}: {error}", file=sys.stderr)
    return STATUS[error.kind] if isinstance(error, Rejected) else 1


def unpack(decoder: Decoder, session: Session, folder: Path) -> None:
    name = Path(os.fsdecode(session.name))
    if name.is_absolute() or ".." in name.parts or b"\0" in session.name:
        raise OSError(f"{session.name!r} names no file inside the folder")
    content = decoder.decode(session)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m reference",
        description="Decodes each session of an archive to a file. A session of tokens gives its "
        "tokens as little-endian i32.",
    )
    parser.add_argument("archive", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", type=Path, action="append", help="a GGUF file; repeat it for a split model"
    )
    parser.add_argument(
        "--salvage", action="store_true", help="rebuild the index, from the last sound commit"
    )
    options = parser.parse_args()
    try:
        model = Gguf([path.read_bytes() for path in options.model]) if options.model else None
        archive = Archive(options.archive.read_bytes(), salvage=options.salvage)
    except (Rejected, OSError) as error:
        return report(options.archive, error)
    if archive.incomplete:
        print(f"{options.archive}: commits or records may be lost", file=sys.stderr)
    decoder, status = Decoder(archive, model), 0
    for key in archive.keys(Table.SESSIONS):
        try:
            unpack(decoder, archive.session(key), options.folder)
        except (Rejected, OSError) as error:
            status = report(options.archive, error)
    return status


if __name__ == "__main__":
    sys.exit(main())
