"""With the real mlx-lm, on the CPU, a restored cache generates what the original does."""

from models import Tokenizer, mlx_model, text  # isort: skip
from pathlib import Path

import kvtrie
import kvtrie.mlx as km
import mlx.core as mx
import numpy as np
import pytest
import tokenizers
import transformers
from harness import ask, run_example, unpacked
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as caches


def generate(model, ids, cache, count=12, **more):
    steps = list(generate_step(mx.array(ids), model, max_tokens=count, prompt_cache=cache, **more))
    return [token for token, _ in steps], np.array([np.array(odds) for _, odds in steps])


@pytest.mark.parametrize(
    ("kind", "window", "options"),
    [
        ("llama", None, {}),
        ("llama", 40, {}),
        ("llama", None, {"kv_bits": 4, "kv_group_size": 32}),
        ("gemma3_text", None, {}),
        ("mamba", None, {}),
    ],
    ids=["plain", "rotating", "quantised", "sliding", "recurrent"],
)
def test_generation_from_a_restored_cache_is_the_originals(kind, window, options):
    model = mlx_model(kind)
    with kvtrie.open("a.kvt") as archive:
        cache, rest = km.restore(archive, model, text(1, 100))
        cache = [caches.RotatingKVCache(window, 4) for _ in cache] if window else cache
        tokens = rest + generate(model, rest, cache, **options)[0]
        km.save(archive, "chat", model, tokens, cache)
        assert km.restore(archive, mlx_model(kind, seed=1), tokens)[1] == tokens
        restored, rest = km.restore(archive, mlx_model(kind), tokens + text(2, 9))
        assert rest == text(2, 9)
        ours, theirs = (
            generate(model, rest, restored, **options),
            generate(model, rest, cache, **options),
        )
        assert np.array_equal(ours[1], theirs[1])
        added = km.save(archive, "next", model, tokens + rest + ours[0], restored)
        assert added.shared_tokens == (4 if window else 0 if kind == "mamba" else 112)
        cut, rest = km.restore(archive, model, tokens[:80])
        assert len(rest) == (1 if kind == "llama" and not window else 80)
        assert np.allclose(
            generate(model, rest, cut, 1, **options)[1],
            generate(model, tokens[:80], None, 1, **options)[1],
            atol=0.2,
        )


@pytest.mark.parametrize("bits", [2, 3, 6, 8])
def test_its_own_files_are_exact_and_read_in_position_order(bits):
    keys, values = (mx.random.normal((1, 2, 90, 64)).astype(mx.bfloat16) for _ in range(2))
    layers = [caches.KVCache(), caches.RotatingKVCache(32, 4), caches.QuantizedKVCache(32, bits)]
    layers += [caches.CacheList(caches.ArraysCache(1), caches.KVCache()), caches.ChunkedKVCache(32)]
    for layer in [*layers[:3], layers[3][1], layers[4]]:
        for cut in (slice(0, 50), *(slice(at, at + 1) for at in range(50, 90))):
            layer.update_and_fetch(keys[:, :, cut], values[:, :, cut])
    layers[3][0][0] = mx.ones((1, 4, 4))
    caches.save_prompt_cache("c.safetensors", layers, {"model": "m"})
    assert ask("pack", "a.kvt", "c.safetensors")["sessions"][0]["format"] == "safetensors"
    assert unpacked("a.kvt", "c.safetensors") == Path("c.safetensors").read_bytes()
    with kvtrie.open("a.kvt") as archive:
        found = archive.read("c.safetensors").layers
    assert found[1].positions.tolist() == [0, 1, 2, 3, *range(62, 90)] and len(found) == 5
    codes, scales, biases = layers[2].values
    wide = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), 32, bits)
    for index, layer in found.items():
        expected = np.array((wide if index == 2 else values).astype(mx.float32))[0][
            :, layer.positions
        ]
        assert np.allclose(layer.values.astype(np.float32), expected, atol=1e-5)


def test_the_lossy_codec_keeps_to_its_quality():
    model, ids = mlx_model(), text(9, 700)
    km.train("p.kvp", model, Tokenizer(), [text(seed, 800) for seed in range(4)], context=800)
    cache = caches.make_prompt_cache(model)
    model(mx.array([ids[:600]]), cache=cache)
    with kvtrie.open("a.kvt") as archive:
        added = km.save(archive, "s", model, ids[:600], cache, codec="lossy", profile="p.kvp")
        restored, rest = km.restore(archive, model, ids)
    logits = [model(mx.array([rest]), cache=c) for c in (cache, restored)]
    true, ours = (x - mx.logsumexp(x, -1, keepdims=True) for x in logits)
    assert 0.0002 < (mx.exp(true) * (true - ours)).sum(-1).mean().item() < 0.004
    assert ask("inspect", "a.kvt")["bytes"]["lossy_rows"] < added.source_bytes / 6


def test_the_manuals_example():
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(200)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    names = run_example("mlx_lm", model=mlx_model(), tokenizer=tokenizer, tokens=text(1, 30))
    assert ask("list", "chats.kvt")["sessions"][0]["tokens"] == 30 + len(names["reply"]) > 30
