"""Adds the vectors that the manifest lacks. One that it has is never made again."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from reference import Archive, Decoder, Kind, Rule, read_profile_file
from reference.notes import read_serving_record, session_text
from reference.profiles import FILE_MAGIC
from reference.sessions import Codec
from tiny_model import MODELS, model_bytes

from .crafted import CRAFTED
from .draft import UNDECODABLE, Draft, gguf
from .invalid import FROZEN, Breach, make_breach
from .waiver import waived
from .written import WRITTEN, Workshop

FOLDER = Path(__file__).resolve().parents[1]
VERSION = "v1_6"
Entry = dict[str, Any]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def decoded_sessions(content: bytes, model: str | None) -> list[Entry]:
    archive = Archive(content)
    decoder = Decoder(archive, gguf(model) if model else None)
    sessions = []
    for session in sorted(archive.sessions(), key=lambda session: session.name):
        data = decoder.decode(session)
        name, codec = session.name.decode(), session.codec.name.lower()
        sessions.append({"name": name, "codec": codec, "size": len(data), "sha256": sha256(data)})
        if (text := session_text(decoder, session)) is not None:
            sessions[-1]["text"] = text.decode()
    return sessions


def save(file: str, content: bytes, model: str | None) -> Entry:
    (FOLDER / file).write_bytes(content)
    print(file, len(content))
    return {"file": file, "sha256": sha256(content), "model": model}


def save_valid(name: str, content: bytes, model: str | None, flags: Sequence[str] = ()) -> Entry:
    if content.startswith(FILE_MAGIC):
        key, predictors = read_profile_file(content)
        entry = save(f"valid/{name}.kvp", content, None)
        return entry | {"profile_id": f"{key:032x}", "predictors": len(predictors)}
    sessions = decoded_sessions(content, model)
    needing = (Codec.MODEL, Codec.CODED_TOKENS)
    entry = save(f"valid/{name}.kvt", content, model) | {
        "needs_model": any(Codec[session["codec"].upper()] in needing for session in sessions),
        "flags": list(flags),
        "sessions": sessions,
    }
    if record := read_serving_record(Archive(content)):
        entry["requests"] = sum(totals.requests for _, totals in record.models.values())
    return entry


def written(feature: str) -> Entry:
    with tempfile.TemporaryDirectory() as folder:
        shop = Workshop(Path(folder))
        content = WRITTEN[feature](shop) or shop.archive.read_bytes()
    entry = save_valid(f"{VERSION}_{feature}", content, shop.model_name, shop.flags)
    for session in entry.get("sessions", ()):
        original = shop.originals.get(session["name"])
        if original is not None and sha256(original) != session["sha256"]:
            raise RuntimeError(f"{feature}: {session['name']} is not what was packed")
    return entry


def crafted(feature: str) -> Entry:
    draft = Draft(feature)
    content = CRAFTED[feature](draft) or draft.finish()
    return save_valid(f"{VERSION}_{feature}", content, draft.model_name)


def decodes_if_waived(rule: Rule, breach: Breach) -> bool:
    """Limits are not tried, as that is what they are there to prevent."""
    if rule.kind == Kind.OVER_A_LIMIT:
        return False
    try:
        with waived(rule):
            if breach.suffix == ".kvp":
                return bool(read_profile_file(breach.content))
            return bool(decoded_sessions(breach.content, breach.model))
    except UNDECODABLE:
        return False


def invalid(rule: Rule) -> Entry:
    name, breach = rule.name.lower(), make_breach(FROZEN[rule])
    return save(f"invalid/{name}{breach.suffix}", breach.content, breach.model) | {
        "rule": name,
        "kind": rule.kind.value,
        "decodes_if_waived": decodes_if_waived(rule, breach),
    }


def main() -> None:
    path = FOLDER / "manifest.json"
    manifest = json.loads(path.read_text())
    for name in MODELS:
        manifest["models"].setdefault(name, sha256(model_bytes(name)))
    features = {Path(entry["file"]).stem.split("_", 2)[2] for entry in manifest["valid"]}
    rules = {Rule[entry["rule"].upper()] for entry in manifest["invalid"]}
    with np.errstate(all="ignore"):
        manifest["valid"] += [written(name) for name in WRITTEN if name not in features]
        manifest["valid"] += [crafted(name) for name in CRAFTED if name not in features]
    manifest["invalid"] += [invalid(rule) for rule in Rule if rule not in rules]
    path.write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
