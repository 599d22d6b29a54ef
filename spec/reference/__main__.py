"""python -m reference ARCHIVE FOLDER [--model GGUF] [--salvage]"""

import argparse
import sys
from pathlib import Path

from . import Archive, Decoder, Gguf, Kind, Rejected

STATUS = {Kind.DAMAGED: 3, Kind.UNSUPPORTED: 4, Kind.OVER_A_LIMIT: 4}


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
        decoder = Decoder(archive, model)
        for session in archive.sessions():
            name = Path(session.name.decode(errors="surrogateescape"))
            if name.is_absolute() or ".." in name.parts or b"\0" in session.name:
                raise OSError(f"{session.name!r} names no file inside the folder")
            content = decoder.decode(session)
            path = options.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except Rejected as error:
        print(f"{options.archive}: {error}", file=sys.stderr)
        return STATUS[error.kind]
    except OSError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
