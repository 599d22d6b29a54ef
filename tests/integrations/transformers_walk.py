"""Walks through the language models of transformers, and says how kvtrie does with each.

    python tests/integrations/transformers_walk.py LOG [KIND...]

LOG keeps each verdict, so a second run tries only those kinds, or else the ones that were not
supported. Once all have a sound verdict, it writes the table in docs/transformers-models.md.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "build" / "python"))

import kvtrie  # noqa: E402
import kvtrie.transformers as kt  # noqa: E402
import tiny_transformers as tiny  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from kvtrie._torch_probe import Outline, outline_of  # noqa: E402

PAGE = ROOT / "docs" / "transformers-models.md"
SECONDS = 40
MORE_MEMORY_BYTES = 3 * 2**30
ANY_PREFIX, AT_END, REFUSED, NOT_RUN = "any prefix", "whole session", "refused", "not run"
WRONG = "wrong"
SUPPORTED = (ANY_PREFIX, AT_END)
TITLES = {
    ANY_PREFIX: "Any prefix is restored. Windows need `whole_windows=True`",
    AT_END: "Only a whole session is restored, as it has states",
    REFUSED: "Refused",
    NOT_RUN: "Not tested, as the test's tiny one does not run",
}
Verdict = tuple[str, str]  # one of those words, and the cause


def generate(model: Any, inputs: dict[str, Any], cache: Any = None, **more: Any) -> Any:
    given = {} if cache is None else {"cache": cache}
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, **given, **{"max_new_tokens": 3} | options | more)


def distance(ours: Any, theirs: Any) -> float:
    found, expected = torch.stack(ours.logits), torch.stack(theirs.logits)
    return float((found - expected).norm() / expected.norm())


def continued(archive: kvtrie.Archive, model: Any, tokens: list[int], picture: int | None) -> int:
    """Returns how many tokens are restored, and asserts that the model goes on as with no cache."""
    inputs = tiny.inputs_of(model, tokens, picture)
    expected = generate(model, inputs)
    # Whatever the model itself remembers is now of another prompt.
    generate(model, tiny.inputs_of(model, tiny.text(9, 7)), max_new_tokens=1)
    cache = kt.restore(archive, model, tokens, media=inputs)
    count = int(cache.get_seq_length())
    moved = distance(
        generate(model, kt.inputs_for(model, cache, inputs), cache, use_cache=True), expected
    )
    assert moved < 1e-3, f"after {count} of {len(tokens)} tokens the logits are {moved:.2g} off"
    return count


def states_of(cache: Any) -> list[Any]:
    names = ("conv_states", "recurrent_states")
    return [getattr(layer, name, None) for layer in cache.layers for name in names]


def form_of(outline: Outline) -> object:
    """Returns what a probe of the first layers must find just as one of all layers does."""
    layers = [outline.sample.layers[index] for index in outline.rows]
    rows = [(rows.shape, rows.dtype) for layer in layers for rows in (layer.keys, layer.values)]
    return outline.rows, rows, outline.rest.attributes, outline.is_stepwise


def judge(kind: str) -> Verdict:
    picture = 1 if "+" in kind else None
    try:
        model = tiny.build(kind)
        start = tiny.text(1, 9) + (tiny.picture_tokens(model) if picture else []) + tiny.text(2, 16)
        inputs = tiny.inputs_of(model, start, picture)
        if not torch.stack(generate(model, inputs).logits).isfinite().all():
            return NOT_RUN, "its logits are not finite"
    except Exception as error:
        return NOT_RUN, repr(error)
    with (
        tempfile.TemporaryDirectory() as folder,
        kvtrie.open(f"{folder}/a.kvt", threads=1) as archive,
    ):
        try:
            first = outline_of(model, may_be_shallow=True)
            cache = kt.restore(archive, model, start, media=inputs, whole_windows=True)
        except kvtrie.UnsupportedError as error:
            name, _, why = str(error).partition(" is not supported: ")
            assert name == type(model).__name__, error
            return REFUSED, why
        output = generate(model, inputs, cache, use_cache=True, suppress_tokens=range(200, 300))
        stored = kt.save(archive, "s", model, output, cache, media=inputs).tokens
        assert form_of(first) == form_of(outline_of(model)), (
            "its first layers are not like the rest"
        )
        again = kt.restore(archive, model, output.sequences, media=inputs, whole_windows=True)
        # A tiny model's logits may hardly show its states, so those are compared themselves.
        torch.testing.assert_close(states_of(again), states_of(cache), rtol=0, atol=0)
        longer = output.sequences[0].tolist() + tiny.text(3, 5)
        assert continued(archive, model, longer, picture) >= stored, "its session is not restored"
        if picture:
            assert continued(archive, model, longer, picture + 1) <= 10
        shared = continued(archive, model, start[:-4] + tiny.text(4, 6), picture)
        return ANY_PREFIX if shared >= len(start) - 4 else AT_END, ""


def judge_in_child(kind: str) -> Verdict:
    """A model that takes too much time or memory, or crashes, ends only its own process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * os.sysconf("SC_PAGE_SIZE") + MORE_MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        torch.set_num_threads(1)
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        with warnings.catch_warnings(record=True) as seen:
            try:
                sender.send(judge(kind))
            except Exception as error:
                misses = [str(one.message) for one in seen if "restored" in str(one.message)]
                sender.send((WRONG, f"{error!r} {misses}"))

    process = context.Process(target=child)
    process.start()
    sender.close()
    try:
        verdict: Verdict = receiver.recv() if receiver.poll(5 * SECONDS) else (WRONG, "it hangs")
    except EOFError:
        verdict = WRONG, "its process ended"
    process.kill()
    process.join()
    return verdict


def page_of(verdicts: dict[str, Verdict]) -> str:
    def row(title: str, names: Sequence[str]) -> str:
        return f"| {title} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |\n"

    def having(word: str, why: str | None = None) -> list[str]:
        causes = {k: v[1].partition(" (")[0] for k, v in verdicts.items() if v[0] == word}
        return sorted(kind for kind, cause in causes.items() if why in (None, cause))

    causes = sorted({why.partition(" (")[0] for word, why in verdicts.values() if word == REFUSED})
    supported = len(having(ANY_PREFIX) + having(AT_END))
    return (
        "# The models of transformers\n\n"
        "[A test](../tests/integrations/transformers_walk.py) writes this page. It builds each"
        f" causal language model of transformers {transformers.__version__} as a tiny one with"
        " random weights, and compares the logits after a restored prefix with those after a"
        " prefill. `+picture` is the vision-language model with a picture in its prompt."
        f" Of the {len(verdicts) - len(having(NOT_RUN))} that run, {supported} are"
        " [supported](transformers.md).\n\n"
        "| | count | `model_type` |\n| --- | --- | --- |\n"
        + row(TITLES[ANY_PREFIX], having(ANY_PREFIX))
        + row(TITLES[AT_END], having(AT_END))
        + "".join(row(f"{TITLES[REFUSED]}: {why}", having(REFUSED, why)) for why in causes)
        + row(TITLES[NOT_RUN], having(NOT_RUN))
    )


def main(log: Path, kinds: list[str]) -> int:
    lines = log.read_text().splitlines() if log.exists() else []
    verdicts = {kind: (word, why) for kind, word, why in map(json.loads, lines)}
    open_kinds = [kind for kind in tiny.kinds() if verdicts.get(kind, ("",))[0] not in SUPPORTED]
    # What every model needs is imported once, and not in each child.
    judge("llama")
    for kind in kinds or open_kinds:
        verdicts[kind] = judge_in_child(kind)
        print(kind, *verdicts[kind], flush=True)
        with log.open("a") as file:
            print(json.dumps([kind, *verdicts[kind]]), file=file)
    words = [word for word, _ in verdicts.values() if word != NOT_RUN]
    if WRONG in words or sum(word in SUPPORTED for word in words) < 0.9 * len(words):
        return 1
    if verdicts.keys() >= set(tiny.kinds()):
        PAGE.write_text(page_of(verdicts))
    return 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
