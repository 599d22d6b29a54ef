"""Valid vectors that the kvtrie program writes."""

import os
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from reference.elements import BF16, F8_E4M3, F8_E5M2, F32, TYPES
from tiny_model import draw, model_bytes

from .slots import Attention, recurrent, safetensors, slot, tokens

BUILT = Path(__file__).resolve().parents[3] / "build" / "bin" / "kvtrie"
PROGRAM = Path(os.environ.get("KVTRIE_PROGRAM", BUILT))
WORDS = "the tide rose and fell over a grey stone wall while gulls called out to sea"
LOSSY = ("--codec", "lossy", "--quality", "low")


def prose(seed: str, characters: int) -> str:
    words = WORDS.split()
    return " ".join(words[n] for n in draw(seed, characters, len(words)))[:characters]


class Workshop:
    """Runs the program in a folder, on one archive."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.archive = folder / "vector.kvt"
        self.model_name: str | None = None
        self.flags: list[str] = []
        self.originals: dict[str, bytes] = {}  # what sessions must decode to, where it is known

    def run(self, *words: object) -> bytes:
        command = [str(word) for word in (PROGRAM, *words, "--threads", 1, "--quiet")]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{command}: {done.stderr.decode()}")
        return done.stdout

    def do(self, verb: str, *words: object) -> bytes:
        return self.run(verb, self.archive, *words)

    def use_model(self, name: str, *flags: str) -> None:
        self.model_name, self.flags = name, list(flags)
        (self.folder / "model.gguf").write_bytes(model_bytes(name))

    def with_model(self, verb: str, *words: object) -> bytes:
        return self.do(verb, *words, "--model", "model.gguf", *self.flags)

    def pack(self, name: str, content: bytes, *words: object) -> None:
        (self.folder / name).write_bytes(content)
        self.do("pack", name, *words)
        self.originals[name] = content

    def capture(self, name: str, text: str, *words: object, cache: str = "f16") -> None:
        types = ("-ctk", cache, "-ctv", cache)
        self.with_model("capture", "--name", name, "--prompt", text, *types, *words)

    def train(self, codec: str) -> tuple[str, str]:
        (self.folder / "training.txt").write_text(prose("training", 2390))
        words = ("--model", "model.gguf", "--ctx-size", 800, "--codec", codec)
        self.run("train", "-o", "profile.kvp", "training.txt", *words)
        return "--profile", "profile.kvp"


SMALL = Attention(range(12))


def empty(w: Workshop) -> None:
    w.pack("a", slot(SMALL))
    w.do("remove", "a")
    w.do("compact")


def opaque(w: Workshop) -> None:
    w.pack("short", b"Not a cache.")
    w.pack("long", prose("opaque", 500).encode() * 10)
    w.pack("cut", slot(Attention(range(3)))[:-50])


def plain(w: Workshop) -> None:
    for kind in (F32, BF16):
        w.pack(kind.name, slot(Attention(range(4), kind=kind)), "--level", 1)


def predicted(w: Workshop, kinds: slice, rows: int) -> None:
    for kind in TYPES[kinds]:
        w.pack(kind.name, slot(Attention(range(rows), kind=kind)))


def fp8(w: Workshop) -> None:
    """The first commit has no feature bit, and the later ones have."""
    w.pack("f16", slot(Attention(range(2))))
    w.pack("slot", slot(Attention(range(96), kind=F8_E4M3, transposed=True)))
    w.pack("tensors", safetensors(96, F8_E5M2))


def sliding(w: Workshop) -> None:
    for name, end in (("a", 20), ("b", 26)):
        window = Attention(range(end - 12, end), seed="window", width=16)
        w.pack(name, slot(Attention(range(end), width=16), window))


def tensors(w: Workshop) -> None:
    (w.folder / "tokens.json").write_text(str(tokens(8)))
    w.pack("detached", safetensors(8), "--tokens", "tokens.json")
    w.pack("bare", safetensors(6))


def hdf5(w: Workshop) -> None:
    w.pack("slot", slot(Attention(range(4))))
    w.do("unpack", "slot", "--as", "hdf5", "-o", "cache.h5")
    w.archive.unlink()
    w.pack("a", (w.folder / "cache.h5").read_bytes())


def labels(w: Workshop) -> None:
    w.pack("a", slot(Attention(range(2))), "--meta", "user=ada", "--kv-heads", 2)
    w.do("label", "a", "--meta", "topic=tides ☂", "--rotation", "off")


def branches(w: Workshop) -> None:
    w.pack("short", slot(Attention(range(6))))
    w.pack("longer", slot(SMALL))
    forked = bytearray(slot(SMALL))
    forked[-3 * 64] ^= 1
    w.pack("forked", bytes(forked))


def near_copy(w: Workshop) -> None:
    w.pack("first", slot(Attention(range(64))))
    w.pack("second", slot(Attention(range(64), disturbed=True)))


def removal(w: Workshop) -> None:
    w.pack("kept", b"The first bytes.")
    w.pack("removed", b"Gone.")
    w.do("remove", "removed")
    w.pack("kept", b"The bytes that replace them.", "--replace")


def compacted(w: Workshop) -> None:
    for rows in (4, 8, 12):
        w.pack(f"{rows} rows", slot(Attention(range(rows))))
    w.do("remove", "12 rows")
    w.do("compact")


def freed(w: Workshop) -> None:
    """Space is freed twice, around a shared prefix, and a session is removed after that."""
    w.pack("long", slot(Attention(range(12))))
    w.pack("large", slot(Attention(range(96), seed="large")))
    w.pack("short", slot(Attention(range(4))))
    for name in ("large", "long"):
        w.do("remove", name)
        w.do("compact", "--in-place")
    removal(w)


def use(w: Workshop) -> None:
    w.use_model("narrow")
    w.capture("a", "tide")
    w.with_model("resume", "a", "--prompt", "s", "-n", 1)
    w.model_name = None


def damaged_slot(w: Workshop) -> bytes:
    w.pack("a", b"Found through the second slot.")
    return bytes(64) + w.archive.read_bytes()[64:]


def trailing_bytes(w: Workshop) -> bytes:
    """As after a crash before either slot was written."""
    w.pack("a", b"Committed.")
    before = w.archive.read_bytes()
    w.pack("b", b"Never acknowledged.")
    return before + w.archive.read_bytes()[len(before) : -7]


def profiled(w: Workshop) -> None:
    w.use_model("narrow")
    profile = w.train("exact")
    for cache in ("f16", "q8_0"):
        w.capture(cache, prose(cache, 28), *profile, cache=cache)
    w.capture("modelled", "A" + prose("half", 27), "--codec", "model", "--level", 4)


def profiled_rotated(w: Workshop) -> None:
    w.use_model("llama")
    profile = w.train("exact")
    for cache in ("q8_0", "q5_1"):
        w.capture(cache, prose(cache, 28), *profile, cache=cache)
    w.model_name = None


def lossy(w: Workshop) -> None:
    w.use_model("narrow")
    profile = w.train("lossy")
    w.capture("f16", prose("f16", 270), *profile, *LOSSY)
    w.with_model("resume", "f16", "--prompt", " sea", "-n", 4, "--save", "continued", *LOSSY)
    w.capture("q8_0", "Q" + prose("q8_0", 30), *LOSSY, cache="q8_0")
    w.model_name = None


def profile_file(w: Workshop) -> bytes:
    w.use_model("narrow")
    return (w.folder / w.train("exact")[1]).read_bytes()


def modelled(w: Workshop, model: str, cache: str = "f16", flags: tuple[str, ...] = ()) -> None:
    """With coded tokens too, which depend on the last layer and the output."""
    w.use_model(model, *flags)
    w.capture("a", "the tide rose", "--codec", "model", cache=cache)
    w.capture("tokens", "gulls called", "--codec", "tokens", "--level", 9)


def modelled_turns(w: Workshop) -> None:
    w.use_model("llama")
    for name, text in (("a", "the tide rose"), ("b", "the tide rose and fell"), ("c", "the tile")):
        w.capture(name, text, "--codec", "model")


def session_of_tokens(w: Workshop, level: int) -> None:
    w.use_model("llama")
    w.capture("a", prose("tokens", 40), "--codec", "tokens", "--level", level)


def vocabulary(w: Workshop) -> None:
    """At this level no block is quick, so the archive has no feature bit."""
    w.use_model("narrow")
    w.capture("a", "the tide ☂", "--level", 1)
    w.model_name = None


ROPE_FLAGS = ("--rope-freq-base", "500", "--rope-scaling", "linear", "--rope-scale", "3")
# A function gives the vector's bytes, or leaves them in the archive.
WRITTEN: dict[str, Callable[[Workshop], bytes | None]] = {
    "empty": empty,
    "opaque": opaque,
    "plain": plain,
    "paired": lambda w: w.pack("a", slot(SMALL), "--level", 1),
    "predicted_floats": partial(predicted, kinds=slice(2, 5), rows=24),
    "predicted_quantised": partial(predicted, kinds=slice(5, 11), rows=48),
    "fp8": fp8,
    "whole_context": lambda w: w.pack("a", slot(Attention(range(3)), context=True)),
    "transposed": lambda w: w.pack("a", slot(Attention(range(5), transposed=True))),
    "shuffled": lambda w: w.pack("a", slot(Attention([4, 5, 0, 1, 2, 6, 3]))),
    "sliding": sliding,
    "arrays": lambda w: w.pack("a", slot(Attention(range(3)), after=recurrent(2))),
    "by_head": tensors,
    "hdf5": hdf5,
    "labels": labels,
    "branches": branches,
    "near_copy": near_copy,
    "removal": removal,
    "compacted": compacted,
    "freed": freed,
    "use": use,
    "damaged_slot": damaged_slot,
    "trailing_bytes": trailing_bytes,
    "profiled": profiled,
    "profiled_rotated": profiled_rotated,
    "lossy": lossy,
    "profile_file": profile_file,
    "model_turns": modelled_turns,
    "model_rotated": partial(modelled, model="qwen3", cache="q8_0"),
    "model_weight_types": partial(modelled, model="qwen2", cache="bf16"),
    "model_smollm3": partial(modelled, model="smollm3", cache="f32"),
    "model_settings": partial(modelled, model="llama", flags=ROPE_FLAGS),
    "tokens": partial(session_of_tokens, level=6),
    "coded_tokens": partial(session_of_tokens, level=9),
    "vocabulary": vocabulary,
}
