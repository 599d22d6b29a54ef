"""Packs a passage's cache lossily with one profile or another, and judges what comes back."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from fidelity import Judge, Score
from self_training import SelfTrained, self_trained
from setting import Setting
from slot_files import SINKS, read_planes, write_changed
from timing import KVTRIE, Word, ask
from workloads import Model

LEAST_EXCESS = 1e-5


@dataclass
class TrainedCodec:
    setting: Setting
    model: Model
    trained: SelfTrained
    judge: Judge

    @property
    def decoded(self) -> Path:
        return self.setting.scratch / "decoded"

    def add_floor(self, score: Score) -> None:
        planes = np.stack(read_planes(self.judge.passage.cache))
        flips = np.random.default_rng(1).integers(0, 2, planes[:, SINKS:].shape, np.uint16)
        planes.view(np.uint16)[:, SINKS:] ^= flips
        write_changed(self.judge.passage.cache, planes, self.decoded)
        self.judge.add(self.decoded, 0, score)

    def lossy_flags(self, aim: list[Word]) -> list[Word]:
        return ["--codec", "lossy", *aim, "--no-measure", "--quiet", "--model", self.model.path]

    def add_packed(
        self, aim: list[Word], score: Score, begun: Path | None = None, program: Path = KVTRIE
    ) -> None:
        """It goes into a copy of an archive with a profile, by default that of `serve`."""
        archive, cache = self.setting.scratch / "one.kvt", self.judge.passage.cache
        shutil.copyfile(begun or self.trained.archive, archive)
        added = ask("pack", archive, cache, *self.lossy_flags(aim), program=program)
        ask("unpack", archive, cache.name, "-o", self.decoded, "--force", program=program)
        # Release 1.0 stores no vocabulary, and reports none.
        size = added["bytes_added"] - added.get("vocabulary_bytes", 0)
        self.judge.add(self.decoded, 8 * size, score)

    def kept(self, name: str) -> Path:
        """Returns where something that is fitted on as many tokens is kept between runs."""
        return self.setting.workloads.folder / f"{self.trained.tokens}-{name}"

    def gradient_profile(self, name: str, program: Path = KVTRIE) -> Path:
        """It is trained on the chats that `serve` was sent."""
        path = self.kept(f"{name}.kvp")
        if not path.exists():
            flags: list[Word] = ["--model", self.model.path, "--codec", "lossy", "--quiet"]
            result = ask("train", "-o", path, self.trained.chats, *flags, program=program)
            # Release 1.0 has only the one way to train, and does not name it.
            if not result.get("gradients", True):
                raise RuntimeError(f"{self.model.name} gives no gradients")
        return path

    def gradient_archive(self, name: str, program: Path = KVTRIE) -> Path:
        """Returns an archive with that profile, so that the time to store it counts in no pack."""
        archive, profile = (
            self.setting.scratch / f"{name}.kvt",
            self.gradient_profile(name, program),
        )
        if archive.exists():
            return archive
        flags: list[Word] = ["--model", self.model.path, "--codec", "lossy", "--quality", "low"]
        flags += ["--profile", profile, "--name", "first", "--quiet"]
        ask("capture", archive, "--prompt", "One, two, three, four.", *flags, program=program)
        return archive


def take_floor_off(score: Score, floor: Score) -> None:
    score.divergences = [max(score.kl - floor.kl, LEAST_EXCESS)]


@contextlib.contextmanager
def trained_codec(setting: Setting, model: Model) -> Iterator[TrainedCodec]:
    """It has folders of its own, so that several can run at once."""
    workloads = setting.workloads.of(model)
    own = dataclasses.replace(setting, workloads=workloads, scratch=setting.scratch / model.name)
    own.scratch.mkdir()
    trained = self_trained(workloads, model)
    with contextlib.closing(Judge(model)) as judge:
        yield TrainedCodec(own, model, trained, judge)
