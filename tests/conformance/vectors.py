"""The frozen vectors of spec/vectors, as its manifest describes them."""

import hashlib
import json
import runpy
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "spec" / "vectors"
MANIFEST = json.loads((FOLDER / "manifest.json").read_text())


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def make_model(name, folder):
    """The path of that model in the folder, where it is written if need be."""
    path = Path(folder) / f"{name}.gguf"
    if not path.exists():
        content = runpy.run_path(str(FOLDER / "tiny_model.py"))["model_bytes"](name)
        assert sha256(content) == MANIFEST["models"][name], f"the model {name} has changed"
        path.write_bytes(content)
    return path


@dataclass(frozen=True)
class Session:
    name: str
    codec: str
    size: int
    sha256: str
    text: str | None = None

    @property
    def is_tokens(self):
        """Then the size and hash are of its tokens as i32, and `unpack` needs the engine."""
        return self.codec in ("tokens", "coded_tokens")

    def matches(self, content):
        return (len(content), sha256(content)) == (self.size, self.sha256)


class Vector:
    def __init__(self, entry):
        self.entry = entry
        self.path = FOLDER / entry["file"]
        self.name = self.path.stem
        self.is_profile = self.path.suffix == ".kvp"
        self.model = entry["model"]
        self.needs_model = entry.get("needs_model", self.model is not None)
        self.sessions = [Session(**session) for session in entry.get("sessions", ())]
        self.rule = entry.get("rule")

    def __repr__(self):
        return self.name

    def model_words(self, folder):
        """What a command needs to be told of the model, which is made in the folder."""
        if self.model is None:
            return []
        return ["--model", make_model(self.model, folder), *self.entry.get("flags", ())]


VALID = [Vector(entry) for entry in MANIFEST["valid"] if "sessions" in entry]
PROFILE_FILES = [Vector(entry) for entry in MANIFEST["valid"] if "sessions" not in entry]
INVALID = [Vector(entry) for entry in MANIFEST["invalid"]]
