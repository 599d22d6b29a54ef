"""The part of crossing.py that needs transformers. It reads its job, and answers, in JSON."""

import copy
import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import kvtrie
import kvtrie.engines
import kvtrie.transformers
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_TOKENS = 512
# Each matrix gets noise of these shares of its own spread. The last leaves nothing of the model.
WEIGHT_NOISES = [0.05, 0.3, 3.0]
OTHER_BASES = [110_000.0, 10_000.0]  # SmolLM2's is 100,000.


def prefill(model: Any, tokens: list[int]) -> Any:
    cache = transformers.DynamicCache(config=model.config)
    for part in torch.tensor([tokens]).split(512, dim=1):
        model.model(part, cache=cache)
    return cache


def predictions(model: Any, cache: Any, following: list[int]) -> Any:
    return model(torch.tensor([following]), cache=cache).logits[0].log_softmax(-1)


def errors_of(crossed: kvtrie.engines.Crossed) -> str:
    ends = f"{crossed.first_rows_error:.1%} and {crossed.last_rows_error:.1%}"
    return f"{ends}, turned by {crossed.rope_angle:.3f}"


def other_models(model: Any) -> Iterator[tuple[str, Any]]:
    torch.manual_seed(0)
    for share in WEIGHT_NOISES:
        other = copy.deepcopy(model)
        for weight in other.model.layers.parameters():
            if weight.ndim == 2:
                weight += share * weight.std() * torch.randn_like(weight)
        yield f"weights with {share:.0%} noise", other
    for base in OTHER_BASES:
        rope = {"rope_type": "default", "rope_theta": base}
        yield f"RoPE base {base:,.0f}", load(rope_parameters=rope)


def load(**settings: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **settings)


def outcome(cross: Callable[[], kvtrie.engines.Crossed]) -> str:
    try:
        return f"taken: {errors_of(cross())}"
    except kvtrie.ModelMismatchError as error:
        why = re.search(r"(first|last) (rows|keys) .*?(off|radians)", str(error))
        return f"refused: {why[0] if why else error}"


def try_others(archive: kvtrie.Archive, job: Any, model: Any, tokenizer: Any) -> list[list[str]]:
    short = archive.tokens("prefilled")[:SHORT_TOKENS].tolist()
    ways = ("to", "from")
    rows = [["in transformers", *(f"{way} {kind}" for way in ways for kind in job["sessions"])]]
    for kind, (name, gguf) in job["sessions"].items():
        path = f"{job['archive']}.{kind}.slot"
        archive.convert(name, path, prefix=SHORT_TOKENS)
        archive.add(f"short {kind}", path, model=gguf, level=1)
    for title, other in other_models(model):
        named: dict[str, Any] = {"identity": kvtrie.Model.named(title), "replace": True, "level": 1}
        kvtrie.transformers.save(archive, "other", other, short, prefill(other, short), **named)
        there = partial(kvtrie.engines.to_llama_cpp, archive, "other", replace=True)
        back = partial(kvtrie.engines.to_transformers, archive, model=other, **named)
        cells = [outcome(partial(there, gguf, tokenizer)) for _, gguf in job["sessions"].values()]
        cells += [
            outcome(partial(back, f"short {kind}", tokenizer=tokenizer, source=gguf))
            for kind, (_, gguf) in job["sessions"].items()
        ]
        rows.append([title, *cells])
    return rows


def measure(archive: kvtrie.Archive, job: Any) -> dict[str, Any]:
    model, tokenizer = load(), transformers.AutoTokenizer.from_pretrained(MODEL)
    (tokens,) = {tuple(archive.tokens(name).tolist()) for name, _ in job["sessions"].values()}
    following = tokenizer(job["following"])["input_ids"][: job["next_tokens"]]
    cache = prefill(model, list(tokens))
    kvtrie.transformers.save(archive, "prefilled", model, list(tokens), cache, level=1)
    truth = predictions(model, cache, following)
    found: dict[str, Any] = {"tokens": len(tokens), "to_llama_cpp": {}, "to_transformers": {}}
    for kind, (name, gguf) in job["sessions"].items():
        crossed = kvtrie.engines.to_llama_cpp(archive, "prefilled", gguf, tokenizer)
        found["to_llama_cpp"][kind] = {"name": crossed.name, "errors": errors_of(crossed)}
        # An identity of its own keeps the search from finding the model's own prefill.
        identity = kvtrie.Model.named(kind)
        crossed = kvtrie.engines.to_transformers(
            archive, name, model, tokenizer, source=gguf, identity=identity, level=1
        )
        cache = kvtrie.transformers.restore(archive, model, [*tokens, 0], identity=identity)
        if cache.get_seq_length() != len(tokens):
            raise RuntimeError(f"{crossed.name} was not restored")
        ours = predictions(model, cache, following)
        gains = (truth - ours)[range(len(following) - 1), following[1:]]
        found["to_transformers"][kind] = {
            "kl": float((truth.exp() * (truth - ours)).sum(-1).mean()),
            "perplexity_ratio": float(gains.mean().exp()),
            "errors": errors_of(crossed),
        }
    return found | {"others": try_others(archive, job, model, tokenizer)}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    with kvtrie.open(request["archive"]) as opened, torch.no_grad():
        print(json.dumps(measure(opened, request)))
