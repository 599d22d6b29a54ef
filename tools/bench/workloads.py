"""The caches that the benchmark measures, made by the real engine and kept in build/bench."""

import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from timing import KVTRIE, WORK, Word, ask

MEASURING_FILES = ["wikitext2-test.txt", "lcet10.txt", "agent-airline.jsonl"]
TRAINING_FILES = ["wikitext2-valid.txt", "alice29.txt", "chat-mtbench.jsonl"]
DOCUMENTS = [("wikitext2-test.txt", 0), ("lcet10.txt", 20000), ("wikitext2-test.txt", 600000)]
MOST_CHARACTERS_A_TOKEN = 5
PAST_A_LIMIT = 4  # kvtrie's exit status


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    tokens: int  # in a document
    positions: int  # that it was trained with
    rope_base: float  # 0 if it has no RoPE
    head: int = 64


def capture(archive: Path, model: Model, text: Path, *flags: Word) -> int:
    """The text's tokens if they are too many, and else 0."""
    words = ["capture", archive, "--model", model.path, "--file", text, "-c", model.tokens, *flags]
    result = subprocess.run([str(word) for word in (KVTRIE, *words)], capture_output=True)
    if result.returncode not in (0, PAST_A_LIMIT):
        raise RuntimeError(result.stderr.decode())
    refusal = re.search(r"has (\d+) tokens", result.stderr.decode())
    return int(refusal[1]) if result.returncode and refusal else result.returncode


@dataclass(frozen=True)
class Workloads:
    corpus: Path
    folder: Path = WORK / "caches"

    def of(self, model: Model) -> "Workloads":
        """Returns workloads in a folder of the model's own, so that several can run at once."""
        return Workloads(self.corpus, self.folder / model.name)

    def text(self, name: str) -> str:
        """Chats are their messages' contents, one after another."""
        text = (self.corpus / name).read_text(errors="replace")
        if not name.endswith(".jsonl"):
            return text
        chats = [json.loads(line)["messages"] for line in text.splitlines()]
        return "\n\n".join(message["content"] for chat in chats for message in chat)

    def cache_of(
        self, model: Model, path: Path, text: str, *flags: Word, whole_words: bool = False
    ) -> Path:
        """As much of the text as fits the model's tokens, to within 2%. That lies beside it."""
        archive, kept = self.folder / "capture.kvt", path.with_suffix(".txt")
        characters = MOST_CHARACTERS_A_TOKEN * model.tokens
        while not path.exists():
            if characters < model.tokens:
                raise RuntimeError(f"`kvtrie capture` refuses {kept} with {model.path}")
            path.parent.mkdir(parents=True, exist_ok=True)
            archive.unlink(missing_ok=True)
            kept.write_text(text[: text.rfind(" ", 0, characters) if whole_words else characters])
            tokens = capture(archive, model, kept, "--level", 1, "--no-surprisal", *flags)
            if whole_words and tokens > 1.05 * model.tokens:
                characters = int(1.04 * characters * model.tokens / tokens)
            if not tokens:
                ask("unpack", archive, kept.name, "-o", path)
                archive.unlink()
            characters -= characters // 50
        return path

    def document(self, model: Model, number: int, element: str = "f16", batch: int = 512) -> Path:
        path = self.folder / f"{model.name}-{model.tokens}-{number}-{element}-{batch}.slot"
        name, start = DOCUMENTS[number]
        flags: list[Word] = ["-ctk", element, "-ctv", element, "-ub", batch]
        return self.cache_of(model, path, self.text(name)[start:], *flags)

    def training_caches(self, model: Model, tokens: int) -> list[Path]:
        """Passages from all over the training files, a third of the tokens from each."""
        caches = []
        for name in TRAINING_FILES:
            text = self.text(name)
            count = -(-tokens // len(TRAINING_FILES) // model.tokens)
            for number in range(count):
                path = self.folder / f"{model.name}-{model.tokens}-{name[:4]}-{number}-{count}.slot"
                caches.append(self.cache_of(model, path, text[number * len(text) // count :]))
        return caches

    def conversations(self, count: int) -> list[list[dict[str, str]]]:
        """The agent's, one trial of each task."""
        lines = (self.corpus / "agent-airline.jsonl").read_text().splitlines()
        return [json.loads(line)["messages"] for line in sorted(lines)[::4][:count]]

    def agent_archive(self, model: Model, conversations: int) -> Path:
        """Saved after every assistant turn while it fits the context."""
        path = self.folder / f"{model.name}-{model.tokens}-agent-{conversations}.kvt"
        if path.exists():
            return path
        draft, turn = path.with_suffix(".draft"), self.folder / "turn.jsonl"
        draft.unlink(missing_ok=True)
        for number, messages in enumerate(self.conversations(conversations)):
            for last, message in enumerate(messages):
                if message["role"] != "assistant":
                    continue
                chat = {"name": f"{number}-{last:03}", "messages": messages[: last + 1]}
                turn.write_text(json.dumps(chat))
                if capture(draft, model, turn) != 0:
                    break
        return draft.rename(path)

    def agent_saves(self, model: Model, conversations: int, to: Path) -> Iterator[str]:
        """Writes each save to `to` in turn, and yields its name: CONVERSATION-TURN."""
        archive = self.agent_archive(model, conversations)
        for session in ask("list", archive)["sessions"]:
            ask("unpack", archive, session["name"], "-o", to, "--force")
            yield session["name"]
