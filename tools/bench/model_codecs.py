"""The portable pass, and the two codecs that run it."""

import json
import os
import subprocess
from pathlib import Path

from llama_tools import quantised, served_slot
from setting import Setting, bytes_beside_notes
from slot_files import read_planes
from timing import KVTRIE, Job, Word, ask, removing, require_equal, seconds
from workloads import Model

GENERATED_TOKENS = 512
SCALAR_CHARACTERS = 2000


def text_of(setting: Setting, number: int = 0) -> Path:
    return setting.workloads.document(setting.models[0], number).with_suffix(".txt")


def tabulate_pass(setting: Setting, models: dict[str, Model]) -> None:
    rows = [["weights", "tokens", "prefill, s", "pass, s", "pass over prefill"]]
    rows[0] += ["error of K and V", "error of the logits"]
    for name, model in models.items():
        words: list[Word] = [KVTRIE.with_name("kvtrie_pass"), model.path, text_of(setting)]
        found = json.loads(subprocess.check_output([str(w) for w in (*words, setting.rounds)]))
        prefill, ours = min(found["prefill_seconds"]), min(found["pass_seconds"])
        rows.append([name, f"{found['tokens']:,}", f"{prefill:.1f}", f"{ours:.1f}"])
        rows[-1].append(f"{ours / prefill:.2f}")
        rows[-1] += [f"{found[key]:.1e}" for key in ("cache_error", "logit_error")]
    setting.report.table("The portable pass beside the llama.cpp built for this CPU.", rows)


def caches_of(setting: Setting, models: dict[str, Model]) -> dict[str, tuple[Model, Path, float]]:
    """With the bits that a value takes in each."""
    workloads, model = setting.workloads, models["f16"]
    text = text_of(setting).read_text()

    def served(prompt: str, generated: int) -> Path:
        name = f"{model.name}-{model.tokens}-served-{generated}.slot"
        return served_slot(model, prompt, generated, workloads.folder / name)

    return {
        "llama-server, prefilled": (model, served(text, 1), 16),
        "llama-server, generated": (model, served(text[:100], GENERATED_TOKENS), 16),
        "own build": (model, workloads.document(model, 0), 16),
        "own build, bf16 cache": (model, workloads.document(model, 0, "bf16"), 16),
        "own build, q8_0 cache": (model, workloads.document(model, 0, "q8_0"), 8.5),
        "own build, Q4_K_M weights": (
            models["Q4_K_M"],
            workloads.document(models["Q4_K_M"], 0),
            16,
        ),
    }


def tabulate_model(setting: Setting, models: dict[str, Model]) -> None:
    archive, output = setting.scratch / "one.kvt", setting.scratch / "output"
    rows = [["the cache's engine", "tokens", "bits a value", "ratio", "pack, s", "unpack, s"]]
    for name, (model, cache, bits) in caches_of(setting, models).items():
        flags: list[Word] = ["--model", model.path, "--quiet"]
        pack: list[Word] = [KVTRIE, "pack", archive, cache, "--codec", "model", "--level", 9]
        unpack: list[Word] = [KVTRIE, "unpack", archive, cache.name, "-o", output]
        times = [seconds(Job([*pack, *flags], removing(archive)))]
        times.append(seconds(Job([*unpack, *flags], removing(output))))
        require_equal(cache, output)
        ratio = cache.stat().st_size / bytes_beside_notes(archive)
        rows.append([name, f"{ask('inspect', cache)['tokens']:,}", f"{bits / ratio:.2f}"])
        rows[-1] += [f"{ratio:.1f}", *(f"{time:.1f}" for time in times)]
    setting.report.table("`model` at level 9. Weights and caches are f16 unless named.", rows)


def tabulate_tokens(setting: Setting, model: Model) -> None:
    """The fixed cost is what a session of one token adds, under a name as long."""
    archive, measured = setting.scratch / "tokens.kvt", setting.scratch / "measured.kvt"
    flags: list[Word] = ["--model", model.path, "--codec", "tokens", "--level", 9]
    ask("capture", archive, "--name", "first", "--prompt", "A", *flags)
    rows = [["tokens", "cross-entropy, bits a token", "bytes added", "of them fixed"]]
    rows[0] += ["the rest, bits a token", "over the cross-entropy"]
    for number, cache in enumerate(setting.caches(model)):
        measured.unlink(missing_ok=True)
        ask(
            "capture",
            measured,
            "--model",
            model.path,
            "--file",
            text_of(setting, number),
            "--level",
            1,
        )
        (edge,) = ask("inspect", measured)["trie"]
        before = archive.read_bytes()
        fixed = ask("capture", archive, "--name", "other", "--prompt", "A", *flags)["bytes_added"]
        archive.write_bytes(before)
        added = ask("pack", archive, cache, "--name", "other", *flags)["bytes_added"]
        archive.write_bytes(before)
        tokens, bits = edge["tokens"], 8 * (added - fixed)
        rows.append(
            [f"{tokens:,}", f"{edge['prefix_bits'] / tokens:.3f}", f"{added:,}", str(fixed)]
        )
        rows[-1] += [f"{bits / tokens:.3f}", f"{bits / edge['prefix_bits']:.4f}"]
    setting.report.table("`tokens` at level 9, beside the engine's cross-entropy.", rows)


def check_scalar(setting: Setting, model: Model) -> None:
    text = setting.workloads.text("lcet10.txt")[20000:][:SCALAR_CHARACTERS]
    archive, cache = setting.scratch / "scalar.kvt", setting.scratch / "cache"
    flags: list[Word] = ["--model", model.path, "--quiet"]
    ask("capture", setting.scratch / "short.kvt", "--name", "model", "--prompt", text, *flags)
    ask("unpack", setting.scratch / "short.kvt", "model", "-o", cache)
    ask("pack", archive, cache, "--name", "model", "--codec", "model", *flags)
    words: list[Word] = ["--name", "tokens", "--prompt", text[: len(text) // 5], "--level", 9]
    short = ask("capture", archive, *words, "--codec", "tokens", *flags)["sessions"][0]["tokens"]
    for session in (["model", "--against", str(cache)], ["tokens"]):
        command = [str(word) for word in (KVTRIE, "verify", archive, *session, "-t", 1, *flags)]
        subprocess.run(command, check=True, env=os.environ | {"KVTRIE_SIMD": "scalar"})
    setting.report.text(
        f"A `model` session of {len(read_planes(cache)[0])} tokens and a `tokens` one of {short} at"
        " level 9, written with this target and all cores, decode with the scalar one and one"
        " thread."
    )


def run(setting: Setting) -> None:
    model = setting.models[0]
    models = {"f16": model, "Q4_K_M": quantised(model, "Q4_K_M")}
    tabulate_pass(setting, models)
    tabulate_model(setting, models)
    tabulate_tokens(setting, model)
    check_scalar(setting, model)
