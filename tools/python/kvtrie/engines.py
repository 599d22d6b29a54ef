"""Converts a session for another engine's copy of the same model.

kvtrie.engines.to_llama_cpp(archive, "manual", "model.gguf", tokenizer)
kvtrie.engines.to_transformers(archive, "chat", model, tokenizer, source="model.gguf")

Calling either declares the two models to be the same. That is checked on the session's tokens and
rows, and the result is stored as a new session of the target, where searches then find it.
"""

import json
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Any, Unpack

from ._archive import Archive, Coding
from ._errors import BY_KIND, ArchiveIOError, Error, InvalidArgumentError, UnsupportedError
from ._row_agreement import LIMITS
from ._upkeep import Path

__all__ = ["Crossed", "to_llama_cpp", "to_transformers"]

_PROGRAM = FilePath(__file__).parent / "bin" / "kvtrie"


@dataclass(frozen=True)
class Crossed:
    """The new session, and how far the old one was from what the target computes."""

    name: str
    tokens: int
    first_rows_error: float  # Both errors are relative, and averaged over every layer's K and V.
    last_rows_error: float
    rope_angle: float  # in radians, of the last keys


def _cross(archive: Archive, name: str, gguf: Path, tokenizer: Any, flags: Sequence[str]) -> Any:
    """Runs `kvtrie cross`, and returns its report or raises its error."""
    if not isinstance(gguf, str | os.PathLike):
        raise InvalidArgumentError(f"a {type(gguf).__name__} is not the path of a GGUF file")
    if "://" in archive._name:
        raise InvalidArgumentError(f"{archive._name} can only be read; copy the session first")
    if name not in archive:
        raise InvalidArgumentError(f"{archive._name} has no session {name!r}")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".json") as written:
        if hasattr(tokenizer, "backend_tokenizer"):
            print(tokenizer.backend_tokenizer.to_str(), file=written, flush=True)
            tokenizer = written.name
        if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
            raise InvalidArgumentError(
                f"a {type(tokenizer).__name__} is no tokenizer;"
                " give a fast one of transformers, or the path of a tokenizer.json"
            )
        words = [os.fspath(_PROGRAM), "cross", "--json", f"--model={os.fspath(gguf)}", *flags]
        words += [] if tokenizer is None else [f"--tokenizer={os.fspath(tokenizer)}"]
        path = archive._reopening[0] if archive._reopening else archive._name
        result = subprocess.run(
            [*words, "--", path, name], capture_output=True, text=True, errors="replace"
        )
    lines = [line.removeprefix("kvtrie: ") for line in result.stderr.splitlines()]
    if result.returncode != 0:
        kind = BY_KIND[result.returncode - 1] if 1 <= result.returncode <= 5 else ArchiveIOError
        why = lines[-1] if lines else f"`kvtrie cross` ended with the status {result.returncode}"
        raise kind(why.replace("--replace", "replace=True"))
    for line in lines:
        if line.startswith("warning: "):
            warnings.warn(line.removeprefix("warning: "), stacklevel=3)
    return json.loads(result.stdout)


def to_llama_cpp(
    archive: Archive,
    name: str,
    gguf: Path,
    tokenizer: Any = None,
    *,
    new_name: str | None = None,
    from_quantised: bool = False,
    replace: bool = False,
    flags: Sequence[str] = (),
) -> Crossed:
    """Converts a session for that GGUF file, by `kvtrie cross`. It needs no torch.

    `tokenizer` is that of the session's model, or the path of its tokenizer.json. It is needed
    unless the archive has that vocabulary. `flags` are any more of the command's, such as --server.
    """
    if isinstance(flags, str):
        raise InvalidArgumentError(f"flags is a list of words, such as {flags.split()}, not a str")
    words = [*map(str, flags), *([] if new_name is None else [f"--name={new_name}"])]
    words += ["--from-quantised"] * from_quantised + ["--replace"] * replace
    report = _cross(archive, name, gguf, tokenizer, words)
    (session,) = report["sessions"]
    first, last = (report[f"{end}_rows_error"]["mean"] for end in ("first", "last"))
    return Crossed(session["name"], session["tokens"], first, last, report["rope_angle"])


def to_transformers(
    archive: Archive,
    name: str,
    model: Any,
    tokenizer: Any,
    *,
    source: Path,
    new_name: str | None = None,
    identity: Any = None,
    **coding: Unpack[Coding],
) -> Crossed:
    """Converts a session that llama.cpp computed with the GGUF file `source`, for a loaded model.

    `identity` stands for the model's own, as in `kvtrie.transformers.restore`.
    """
    from ._crossing import Crossing

    if not (hasattr(model, "state_dict") and hasattr(model, "config")):
        raise InvalidArgumentError(f"a {type(model).__name__} is no transformers model")
    if tokenizer is None:
        raise InvalidArgumentError("the model's tokenizer is needed, to compare the vocabularies")
    new_name = f"{name}.transformers" if new_name is None else new_name
    if new_name == name:
        raise InvalidArgumentError(f"the new session needs another name than {name!r}")
    try:
        precisions = [_cross(archive, name, source, tokenizer, ["--check-tokens"])["weights"]]
    except Error as error:
        raise type(error)(re.sub(r"--model\b|\bmodel=", "source=", str(error))) from None
    old = next(session for session in archive.inspect().sessions if session.name == name)
    if old.format not in ("ggsq", "ggsn"):
        raise InvalidArgumentError(f"{name!r} is no session of llama.cpp")
    if old.origin == "shifted":
        raise UnsupportedError(f"{name!r} cannot cross: its context may have been shifted")

    try:
        cache = archive.read(name, model=source)
    except Error as error:
        raise type(error)(str(error).replace("model=", "source=")) from None
    # Quantised rows are read as floats, so only the session's size tells how coarse they were.
    values = sum(p.size for layer in cache.layers.values() for p in layer if p is not None)
    bits = 8 * old.source_bytes / max(values, 1)
    precisions.append("coarse" if bits < 8 else "8 bits" if bits < 16 else "float")
    if getattr(model.config, "quantization_config", None):
        precisions.append("coarse")
    is_lossy = old.codec == "lossy" or old.origin == "continued"
    limits = max(LIMITS[precision] for precision in precisions)
    new = Crossing(model, repr(name), limits, is_lossy).convert(cache)

    made_by = f"{old.model_name} ({old.model_fingerprint})" if old.model_fingerprint else None
    archive.add(
        new_name,
        new.layers,
        tokens=new.tokens,
        labels={"crossed-from": name, "crossed-from-model": made_by or "not recorded"},
        continues_lossy=is_lossy or bits < 8,
        model=identity or model,
        **coding,
    )
    return Crossed(
        new_name, len(new.tokens), new.first_rows_error, new.last_rows_error, new.rope_angle
    )
