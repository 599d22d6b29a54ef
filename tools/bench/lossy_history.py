"""Whether the lossy codec keeps to its setting in long contexts, and over many saves."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field

from fidelity import Score
from llama_tools import quantised
from passages import NEXT_TOKENS, Passage, passage_of, passages, spread
from setting import QUALITIES, Setting, bytes_beside_notes
from timing import Word, ask
from trained_codec import TrainedCodec, take_floor_off, trained_codec
from workloads import MEASURING_FILES, Model

LONG_PASSAGES = 2
MEASURED_ROUNDS = (1, 10, 50)
FIRST_TOKENS = 2048
CHARACTERS_A_ROUND = 160
QUALITY: list[Word] = ["--quality", "medium"]


def long_row(setting: Setting, model: Model) -> list[str]:
    floor, scores = Score(), {quality: Score() for quality in ("high", "medium")}
    with trained_codec(setting, model) as codec:
        longest = dataclasses.replace(model, tokens=model.positions)
        for passage in passages(codec.setting.workloads, longest, "measuring", LONG_PASSAGES):
            codec.judge.begin(passage)
            codec.add_floor(floor)
            for quality, score in scores.items():
                codec.add_packed(["--quality", quality], score)
    for score in scores.values():
        take_floor_off(score, floor)
    aims = "; ".join(f"{score.kl / QUALITIES[quality]:.2f}" for quality, score in scores.items())
    ratios = "; ".join(f"{16 / score.rate:.1f}" for score in scores.values())
    return [model.name, f"{floor.kl:.2g}", aims, ratios]


def run_long(setting: Setting) -> None:
    models = [quantised(model, "Q4_K_M") for model in (setting.models[0], setting.smollm2("360M"))]
    setting.report.table(
        f"{LONG_PASSAGES} passages of nearly {models[0].positions - NEXT_TOKENS:,} tokens, with the"
        " profile that `serve` trained on chats of half that. Two figures are for `high` and for"
        " `medium`.",
        [
            ["", "the floor", "KL above the floor, over its aim", "times smaller than f16"],
            *(long_row(setting, model) for model in models),
        ],
    )


@dataclass
class Round:
    """These are of all the conversations after one round, each against a fresh prefill."""

    floor: Score = field(default_factory=Score)
    history: Score = field(default_factory=Score)
    at_once: Score = field(default_factory=Score)  # the fresh cache, packed lossily


def converse(codec: TrainedCodec, start: Passage, text: str, rounds: dict[int, Round]) -> None:
    """Each round restores the session, adds some of the text, and saves it again."""
    archive, tokens, saved, fresh = (
        codec.setting.scratch / name for name in ("rounds.kvt", "tokens.kvt", "saved", "fresh")
    )
    model: list[Word] = ["--model", codec.model.path, "--quiet"]
    lossy: list[Word] = [*model, "--codec", "lossy", *QUALITY]
    archive.write_bytes(codec.trained.archive.read_bytes())
    ask("pack", archive, start.cache, "--name", "chat", "--no-measure", *lossy)
    for number in range(1, MEASURED_ROUNDS[-1] + 1):
        end = text.index(" ", CHARACTERS_A_ROUND)
        turn: list[Word] = [f"--prompt={text[:end]}", "-n", 0, "--save", "chat", "--replace"]
        ask("resume", archive, "chat", *turn, *lossy)
        text = text[end:]
        if number not in MEASURED_ROUNDS:
            continue
        ask("compact", archive, "--quiet")
        size = bytes_beside_notes(archive) - bytes_beside_notes(codec.trained.archive)
        ask("unpack", archive, "chat", "-o", saved, "--force")
        ask("pack", tokens, saved, "--codec", "tokens", "--replace", *model)
        ask("unpack", tokens, saved.name, "-o", fresh, "--force", *model)
        codec.judge.begin(Passage(fresh, text[: 8 * NEXT_TOKENS]))
        codec.judge.add(saved, 8 * size, rounds[number].history)
        codec.add_floor(rounds[number].floor)
        codec.add_packed(QUALITY, rounds[number].at_once)


def run_rounds(setting: Setting) -> None:
    model = quantised(setting.models[0], "Q4_K_M")
    rounds: dict[int, Round] = defaultdict(Round)
    with trained_codec(setting, model) as codec:
        workloads, short = codec.setting.workloads, dataclasses.replace(model, tokens=FIRST_TOKENS)
        texts = [workloads.text(name).replace("\r", "") for name in MEASURING_FILES]
        for number, text in enumerate(spread(texts, len(texts))):
            start = passage_of(workloads, short, f"rounds-{number}", text)
            converse(codec, start, text[len(start.cache.with_suffix(".txt").read_text()) :], rounds)
    rows = [["round", "the floor", "KL above it", "times smaller than f16"]]
    for number, scores in rounds.items():
        for score in (scores.history, scores.at_once):
            take_floor_off(score, scores.floor)
        kls = f"{scores.history.kl:.4f} ({scores.at_once.kl:.4f})"
        ratios = f"{16 / scores.history.rate:.1f} ({16 / scores.at_once.rate:.1f})"
        rows.append([str(number), f"{scores.floor.kl:.4f}", kls, ratios])
    setting.report.table(
        f"{model.name} at `medium`: {len(texts)} conversations that begin with {FIRST_TOKENS:,}"
        " tokens, each against a fresh prefill of its whole history. In brackets is that fresh"
        " cache, packed lossily at once.",
        rows,
    )
