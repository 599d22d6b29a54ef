"""Prints a table, as JSON: the plug-in beside LMCache's codecs, on the cache of the given text."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from lmcache_rig import connector, peer, valkey

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS, CHUNKS = 256, 8
SERDES: dict[str, dict[str, Any] | None] = {
    "none": None,
    "kvtrie": {"type": "kvtrie"},
    "kvtrie, level 1": {"type": "kvtrie", "level": 1},
    "fp8": {"type": "fp8"},
}


def chunks_of(text: str) -> Any:
    """As vLLM hands them over: chunks x (K, V) x layers x tokens x channels, in bf16."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).encode(text[:20_000])
    with torch.no_grad():
        cache = model.model(torch.tensor([ids[: CHUNKS * CHUNK_TOKENS]])).past_key_values
    rows = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers], 1)
    return torch.stack(rows.transpose(2, 3).flatten(3).bfloat16().split(CHUNK_TOKENS, 2))


def main() -> None:
    chunks = chunks_of(Path(sys.argv[1]).read_text())
    rows = [["serde", "bits a value", "relative error", "storing, MB/s", "loading, MB/s"]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chunks.pt")
        torch.save(chunks, path)
        for name, serde in SERDES.items():
            with valkey() as server:
                adapter = connector(server.port) | ({"serde": serde} if serde else {})
                stored, loaded = peer("store", adapter, path), peer("load", adapter, path)
                size = sum(map(server.strlen, server.keys()))
            if loaded["found"] != CHUNKS:
                raise RuntimeError(f"{name} gave back {loaded['found']} chunks")
            speeds = [f"{chunks.nbytes / one['seconds'] / 1e6:.0f}" for one in (stored, loaded)]
            rows.append(
                [name, f"{8 * size / chunks.numel():.2f}", f"{loaded['error']:.2g}", *speeds]
            )
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
