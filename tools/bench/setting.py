"""What a run of the benchmark measures, and the profiles that it measures with."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from report import Report
from timing import WORK, ask
from workloads import TRAINING_FILES, Model, Workloads

# In memory where that is to be had, so that no decoder waits for a disk.
FAST = Path("/dev/shm") if shutil.disk_usage("/dev/shm").free > 2 << 30 else WORK
QUALITIES = {"high": 0.002, "medium": 0.01, "low": 0.05}
LARGER_ROPE_BASES = {"360M": 1e5, "1.7B": 1.3e5}


@dataclass(frozen=True)
class Setting:
    workloads: Workloads
    report: Report
    scratch: Path
    models: list[Model]  # the first is the one for speeds and the agent
    elements: list[str]
    documents: int
    conversations: int
    training_tokens: int
    appends: int
    rounds: int
    swapped_turns: int  # of each conversation whose model is swapped
    listed_sessions: list[int]
    beside: Path | None = None  # the program of release 1.0

    def smollm2(self, size: str) -> Model:
        """Returns a larger model of the first one's family, such as 360M."""
        small = self.models[0]
        path = small.path.with_name(f"smollm2-{size.lower()}.gguf")
        return dataclasses.replace(
            small, name=f"SmolLM2-{size}", path=path, rope_base=LARGER_ROPE_BASES[size]
        )

    def caches(self, model: Model, element: str = "f16") -> list[Path]:
        return [self.workloads.document(model, n, element) for n in range(self.documents)]

    def profile_path(self, model: Model, codec: str) -> Path:
        name = f"{model.name}-{model.tokens}-{self.training_tokens}-{codec}.kvp"
        return self.workloads.folder / name

    def train(self, model: Model, codec: str) -> Any:
        inputs = [self.workloads.corpus / name for name in TRAINING_FILES]
        if codec == "exact":  # the rivals need these caches too, so this saves a prefill
            inputs = self.workloads.training_caches(model, self.training_tokens)
        flags = ["--max-tokens", str(self.training_tokens), "--ctx-size", str(model.tokens)]
        self.workloads.folder.mkdir(parents=True, exist_ok=True)
        output = ["-o", str(self.profile_path(model, codec)), "--force", "--codec", codec]
        return ask("train", *output, "--model", model.path, *inputs, *flags)

    def profile(self, model: Model, codec: str = "exact") -> Path:
        """One for the lossy codec serves the exact one too."""
        if not self.profile_path(model, codec).exists():
            self.train(model, codec)
        return self.profile_path(model, codec)


def note_bytes(archive: Path) -> int:
    """Returns the size of the vocabularies and the serving record, which no ratio counts."""
    return int(ask("inspect", archive)["bytes"]["notes"])


def bytes_beside_notes(archive: Path) -> int:
    return archive.stat().st_size - note_bytes(archive)


def bytes_beside_profile(archive: Path) -> int:
    """The notes are left out too."""
    totals = ask("inspect", archive)
    return int(totals["archive_bytes"] - totals["profile_bytes"] - totals["bytes"]["notes"])
