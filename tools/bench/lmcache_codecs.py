"""Prints a table, as JSON: the plug-in beside LMCache's codecs.

Usage: lmcache_codecs.py TEXT PROFILE
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from lmcache_rig import connector, peer, valkey

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS, CHUNKS, ROUNDS = 256, 8, 7
JUDGED_PREFIXES = (1, 4, CHUNKS)  # in chunks


def serdes_with(profile: str) -> dict[str, dict[str, Any] | None]:
    lossy = {"type": "kvtrie", "profile": profile, "codec": "lossy"}
    return {
        "none": None,
        "fp8": {"type": "fp8"},
        "kvtrie, level 1": {"type": "kvtrie", "level": 1},
        "kvtrie": {"type": "kvtrie"},
        "kvtrie with a profile": {"type": "kvtrie", "profile": profile},
        "kvtrie, lossy at `high`": lossy,
        "kvtrie, lossy at `medium`": lossy | {"quality": "medium"},
    }


class Judge:
    """It has a text's chunks, and tells how far others move the model's predictions."""

    def __init__(self, text: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.ids = transformers.AutoTokenizer.from_pretrained(MODEL).encode(text[:20_000])
        cache = self.model.model(torch.tensor([self.ids[: CHUNKS * CHUNK_TOKENS]])).past_key_values
        rows = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers], 1)
        # As vLLM hands them over: chunks x (K, V) x layers x tokens x channels, in bf16.
        self.chunks = torch.stack(rows.transpose(2, 3).flatten(3).bfloat16().split(CHUNK_TOKENS, 2))
        self.truths = [self.predict_after(self.chunks[:count]) for count in JUDGED_PREFIXES]

    def predict_after(self, chunks: Any) -> Any:
        heads = self.model.config.num_key_value_heads
        rows = torch.cat(list(chunks), 2).float().unflatten(3, (heads, -1)).permute(1, 0, 3, 2, 4)
        cache = transformers.DynamicCache([(keys[None], values[None]) for keys, values in rows])
        ids = self.ids[len(chunks) * CHUNK_TOKENS :][:CHUNK_TOKENS]
        return self.model(torch.tensor([ids]), past_key_values=cache).logits[0].log_softmax(-1)

    def divergences(self, chunks: Any) -> str:
        if torch.equal(chunks, self.chunks):
            return "exact"
        means = [
            (truth.exp() * (truth - self.predict_after(chunks[:count]))).sum(-1).mean()
            for count, truth in zip(JUDGED_PREFIXES, self.truths, strict=True)
        ]
        return "; ".join(f"{mean:.4f}" for mean in means)


def main() -> None:
    torch.set_grad_enabled(False)
    judge, serdes = Judge(Path(sys.argv[1]).read_text()), serdes_with(sys.argv[2])
    chunks, counts = judge.chunks, "; ".join(map(str, JUDGED_PREFIXES))
    heads = ["serde", "bits a value", f"KL after {counts} chunks", "storing, MB/s", "loading, MB/s"]
    rows = [[*heads, "loading, times as fast as fp8", "the same for a process's first load"]]
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "chunks.pt")
        torch.save(chunks, path)
        servers = [stack.enter_context(valkey()) for _ in serdes]
        adapters = [
            connector(server.port) | ({"serde": serde} if serde else {})
            for server, serde in zip(servers, serdes.values(), strict=True)
        ]
        stores, loads = (peer(job, adapters, path, ROUNDS) for job in ("store", "load"))
        rival = loads[list(serdes).index("fp8")]["seconds"]
        for number, name in enumerate(serdes):
            server, stored, loaded = servers[number], stores[number], loads[number]
            if loaded["found"] != CHUNKS:
                raise RuntimeError(f"{name} gave back {loaded['found']} chunks")
            size = sum(map(server.strlen, server.keys())) / ROUNDS
            rows.append(
                [
                    name,
                    f"{8 * size / chunks.numel():.2f}",
                    judge.divergences(torch.load(path.with_suffix(f".{number}.pt"))),
                    *(f"{chunks.nbytes / min(x['seconds']) / 1e6:.0f}" for x in (stored, loaded)),
                    f"{min(rival) / min(loaded['seconds']):.2f}",
                    f"{rival[0] / loaded['seconds'][0]:.2f}",
                ]
            )
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
