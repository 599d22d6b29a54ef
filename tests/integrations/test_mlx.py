"""With the real mlx-lm, on the CPU, a restored cache generates what the original does."""

from models import Tokenizer, mlx_model, text  # isort: skip
import json
import os
import subprocess
import sys
from pathlib import Path

import kvtrie
import kvtrie.mlx as km
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tokenizers
import transformers
from harness import ask, kv, run_example, slot, unpacked
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as caches
from mlx_lm.tuner.lora import LoRALinear
from mlx_tiny import tiny_model


def generate(model, ids, cache, count=12, **more):
    more |= {"quantized_kv_start": 0}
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
        assert hasattr(cache[0], "bits") == ("kv_bits" in options)
        asked = options | {"max_kv_size": window}
        assert km.restore(archive, mlx_model(kind, seed=1), tokens, **asked)[1] == tokens
        restored, rest = km.restore(archive, mlx_model(kind), tokens + text(2, 9), **asked)
        assert rest == text(2, 9)
        ours, theirs = (
            generate(model, rest, restored, **options),
            generate(model, rest, cache, **options),
        )
        assert np.array_equal(ours[1], theirs[1])
        added = km.save(archive, "next", model, tokens + rest + ours[0], restored)
        assert added.shared_tokens == (4 if window else 0 if kind == "mamba" else 112)
        cut, rest = km.restore(archive, model, tokens[:80], **asked)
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
    with kvtrie.open("low.kvt") as archive:
        coding = {"codec": "lossy", "profile": "p.kvp", "quality": "low"}
        km.save(archive, "s", model, ids[:600], cache, **coding)
        assert km.restore(archive, model, ids)[1] == ids[600:]
    logits = [model(mx.array([rest]), cache=c) for c in (cache, restored)]
    true, ours = (x - mx.logsumexp(x, -1, keepdims=True) for x in logits)
    assert 0.0002 < (mx.exp(true) * (true - ours)).sum(-1).mean().item() < 0.004
    assert ask("inspect", "a.kvt")["bytes"]["lossy_rows"] < added.source_bytes / 6


WORDS = [3 + token % 120 for token in text(5, 200)]


def prefill(model, ids, cache=None):
    cache = cache or caches.make_prompt_cache(model)
    mx.eval(model(mx.array([ids]), cache=cache))
    return cache


def restored_tokens(archive, model, ids, **more):
    """Returns how many tokens are restored, having checked the logits against no cache."""
    cache, rest = km.restore(archive, model, ids, **more)
    ours = model(mx.array([rest]), cache=cache)[0, -1]
    assert np.allclose(ours, model(mx.array([ids]))[0, -1], atol=1e-4)
    return len(ids) - len(rest)


def test_a_sample_of_all_models_generates_as_with_no_cache():
    named = ["plamo2", "plamo3", "youtu_llm", "deepseek_v41", "llama4", "falcon_h1", "gemma4_text"]
    named += ["qwen3_5", "lfm2", "granitemoehybrid"]
    walk = [sys.executable, Path(__file__).with_name("mlx_walk.py"), "log.json", "--sample=8"]
    paths = {"PYTHONPATH": str(Path(kvtrie.__file__).parents[1])}
    subprocess.run([*walk, *named], env=os.environ | paths, check=True, timeout=600)
    results = json.loads(Path("log.json").read_text())
    assert not {results[kind][0] for kind in named} & {"refused", "unbuilt"}


@pytest.mark.parametrize("needs", [{"max_kv_size": 30}, {"kv_bits": 4, "kv_group_size": 32}])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_lesser_cache_is_only_for_those_who_ask(needs, labelled):
    model = tiny_model("qwen2", head_dim=32, num_attention_heads=2)
    if "kv_bits" in needs:
        lesser = [layer.to_quantized(32, 4) for layer in prefill(model, WORDS[:60])]
    else:
        lesser = prefill(model, WORDS[:60], caches.make_prompt_cache(model, 30))
    with kvtrie.open("a.kvt") as archive:
        for copy in range(12 if labelled else 2):
            km.save(archive, f"lesser {copy}", model, WORDS[:60], lesser)
            if not labelled:  # Release 1.0 wrote no label.
                archive.label(f"lesser {copy}", labels={"mlx-needs": None})
        with pytest.warns(UserWarning, match=f"restored only with {next(iter(needs))}="):
            assert restored_tokens(archive, model, WORDS[:70], exact=True) == 0
        assert km.restore(archive, model, WORDS[:70], max_kv_size=31, kv_bits=8)[1] == WORDS[:70]
        km.save(archive, "full", model, WORDS[:20] + [1] * 9, prefill(model, WORDS[:20] + [1] * 9))
        assert restored_tokens(archive, model, WORDS[:70]) == 20
        cache, rest = km.restore(archive, model, WORDS[:70], **needs)
        assert rest == WORDS[60:70] and type(cache[0]) is type(lesser[0])


@pytest.mark.parametrize("kind", ["gemma3_text", "mamba"])
def test_the_same_cache_is_saved_again_over_that_of_release_1_0(kind):
    model = mlx_model(kind)
    cache = prefill(model, WORDS[:100])
    caches.save_prompt_cache("old.safetensors", cache)
    with kvtrie.open("a.kvt") as archive:
        archive.add("old", "old.safetensors", tokens=WORDS[:100], model=model)
        for name in ("old", "new", "new"):
            assert km.save(archive, name, model, WORDS[:100], cache).tokens == 100
            assert km.restore(archive, model, WORDS[:101])[1] == WORDS[100:101]
        with pytest.raises(kvtrie.InvalidArgumentError, match="replace=True"):
            km.save(archive, "old", model, WORDS[:99], prefill(model, WORDS[:99]))


def test_a_window_that_has_not_moved_and_a_full_cache_stand_for_each_other():
    model = tiny_model("qwen2")
    with kvtrie.open("a.kvt") as archive:
        window = prefill(model, WORDS[:20], caches.make_prompt_cache(model, 30))
        km.save(archive, "window", model, WORDS[:20], window)
        assert restored_tokens(archive, model, WORDS[:70]) == 20
        km.save(archive, "full", model, WORDS[:60], prefill(model, WORDS[:60]))
        cache, rest = km.restore(archive, model, WORDS[:27], max_kv_size=28)
        assert rest == WORDS[26:27] and cache[0].max_size == 28
        cache, rest = km.restore(archive, model, WORDS[:70], max_kv_size=28)
        assert rest == WORDS[20:70] and cache[0].max_size == 28


@pytest.mark.parametrize("scaling", ["dynamic", "longrope"])
def test_rope_that_depends_on_the_length_is_never_wrong(scaling):
    settings = {"type": scaling, "factor": 4.0, "original_max_position_embeddings": 40}
    settings |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    model = tiny_model("llama", rope_scaling=settings, max_position_embeddings=40)
    is_fixed = scaling == "longrope"  # mlx-lm always takes the long factors.
    with kvtrie.open("a.kvt") as archive:
        km.save(archive, "long", model, WORDS[:90], prefill(model, WORDS[:90]))
        assert restored_tokens(archive, model, WORDS[:31]) == (30 if is_fixed else 0)
        km.save(archive, "short", model, WORDS[:20], prefill(model, WORDS[:20]))
        assert restored_tokens(archive, model, WORDS[:31]) == (30 if is_fixed else 20)
        assert restored_tokens(archive, model, WORDS[:99]) == (90 if is_fixed else 0)


def test_an_adapter_and_its_scale_are_part_of_the_identity():
    model = tiny_model("llama")
    attention = model.layers[0].self_attn
    with kvtrie.open("a.kvt") as archive:
        km.save(archive, "base", model, WORDS[:20], prefill(model, WORDS[:20]))
        attention.k_proj = LoRALinear.from_base(attention.k_proj)
        attention.k_proj.lora_b = 0.01 * mx.random.normal(attention.k_proj.lora_b.shape)
        assert restored_tokens(archive, model, WORDS[:50]) == 0
        km.save(archive, "adapted", model, WORDS[:40], prefill(model, WORDS[:40]))
        assert restored_tokens(archive, model, WORDS[:50]) == 40
        attention.k_proj.scale = 0
        assert restored_tokens(archive, model, WORDS[:50]) == 0
        attention.k_proj = attention.k_proj.linear
        assert restored_tokens(archive, model, WORDS[:50]) == 20


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "mamba"])
def test_another_model_under_the_same_identity_is_a_miss(kind):
    model, named = tiny_model(kind), kvtrie.Model.named("one name")
    with kvtrie.open("a.kvt") as archive:
        km.save(archive, "s", model, WORDS[:40], prefill(model, WORDS[:40]), identity=named)
        assert restored_tokens(archive, model, WORDS[:50], identity=named) == 40
        with pytest.warns(UserWarning, match="computes other values"):
            assert restored_tokens(archive, tiny_model(kind, 1), WORDS[:50], identity=named) == 0


def test_a_setting_that_shows_only_at_late_positions_is_a_miss():
    model, ids = tiny_model("llama"), WORDS * 4
    model.set_dtype(mx.bfloat16)
    with kvtrie.open("a.kvt") as archive:
        km.save(archive, "s", model, ids, prefill(model, ids))
        assert km.restore(archive, model, [*ids, 1])[1] == [1]
        for layer in model.layers:
            layer.self_attn.rope = nn.RoPE(16, base=10000, scale=0.999)
        with pytest.warns(UserWarning, match="computes other values"):
            assert km.restore(archive, model, [*ids, 1])[1] == [*ids, 1]


def test_another_engines_session_gives_way():
    model = tiny_model("llama")
    with kvtrie.open("a.kvt") as archive:
        archive.add("plain", kv(60), tokens=WORDS[:60], model=model)
        archive.add("llama.cpp", slot(65), model=model)
        theirs = archive.tokens("llama.cpp").tolist()
        assert km.restore(archive, model, [*theirs, 1])[1] == [*theirs, 1]
        assert archive.longest_prefix(theirs, model=model).name == "llama.cpp"
        km.save(archive, "own", model, WORDS[:20], prefill(model, WORDS[:20]))
        assert restored_tokens(archive, model, WORDS[:70]) == 20


def test_bad_input_is_refused_by_name():
    class Homemade(caches.KVCache):
        pass

    model = tiny_model("llama")
    cache = prefill(model, WORDS[:20])
    with kvtrie.open("a.kvt") as archive:
        with pytest.raises(kvtrie.UnsupportedError, match="Homemade"):
            km.save(archive, "s", model, WORDS[:20], [Homemade()])
        for wrong in ([], None, cache[0], [(1, 2)]):
            with pytest.raises(kvtrie.InvalidArgumentError, match="no prompt cache"):
                km.save(archive, "s", model, WORDS[:20], wrong)
        for count in (19, 21):
            with pytest.raises(kvtrie.InvalidArgumentError, match="20 tokens"):
                km.save(archive, "s", model, WORDS[:count], cache)
        with pytest.raises(kvtrie.InvalidArgumentError, match="no mlx-lm model"):
            km.restore(archive, "folder", WORDS)
        with pytest.raises(kvtrie.InvalidArgumentError, match="max_kv_size"):
            km.restore(archive, model, WORDS, max_kv_size=-1)


def test_recurrent_states_are_coded_as_matrices():
    model = tiny_model("qwen3_5")
    cache = prefill(model, WORDS[:8])
    sizes = {}
    for level in (2, 6):
        with kvtrie.open(f"{level}.kvt") as archive:
            km.save(archive, "s", model, WORDS[:8], cache, level=level)
            assert restored_tokens(archive, model, WORDS[:12]) == 8
            sizes[level] = archive.inspect().sessions[0].stored_bytes
    assert sizes[6] < 0.9 * sizes[2]


def test_the_manuals_example():
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(200)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    names = run_example("mlx_lm", model=mlx_model(), tokenizer=tokenizer, tokens=text(1, 30))
    assert ask("list", "chats.kvt")["sessions"][0]["tokens"] == 30 + len(names["reply"]) > 30
