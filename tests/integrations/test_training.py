"""Training from Python gives a lossy codec that keeps to its quality, with gradients or without."""

from models import Tokenizer, text, torch_model  # isort: skip
import re

import kvtrie
import kvtrie.mlx as km
import kvtrie.transformers as kt
import mlx.core as mx
import pytest
import tiny_transformers
import torch
import transformers
from harness import ask
from mlx_lm.models.cache import make_prompt_cache
from mlx_tiny import tiny_model
from models import SHAPE

TEXTS = [text(seed, 700) for seed in range(3)]
IDS = text(9, 700)
# The quality `high` aims at a KL of 0.002.
MOST_KL = 0.004


def stages_in(errors):
    return set(re.findall(r"\x1b\[K([a-z][a-z ]*[a-z])", errors))


def hybrid_of_transformers(layer_types=("linear_attention", "full_attention") * 2):
    torch.manual_seed(0)
    settings = SHAPE | {"layer_types": list(layer_types), "num_hidden_layers": len(layer_types)}
    settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "initializer_range": 0.08}
    settings |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def without_gradients():
    """Returns a model whose layers, like many quantised ones, have no derivative."""
    model = torch_model()
    for layer in model.model.layers:
        projection = layer.self_attn.o_proj
        projection.forward = torch.no_grad()(projection.forward)
    return model


@pytest.mark.parametrize("make", [hybrid_of_transformers, without_gradients])
def test_a_transformers_model_without_gradients_is_probed(make, capsys):
    model = make()
    kt.train("p.kvp", model, Tokenizer(), TEXTS, threads=1, progress=True)
    assert {"prefilling", "probing", "calibrating"} <= stages_in(capsys.readouterr().err)
    with torch.no_grad(), kvtrie.open("a.kvt") as archive:
        cache = transformers.DynamicCache(config=model.config)
        model(torch.tensor([IDS[:600]]), cache=cache)
        added = kt.save(archive, "s", model, IDS[:600], cache, codec="lossy", profile="p.kvp")
        restored = kt.restore(archive, model, IDS)
        assert restored.get_seq_length() == 600
        true, ours = (
            model(torch.tensor([IDS[600:]]), cache=c).logits.log_softmax(-1)
            for c in (cache, restored)
        )
    divergence = (true.exp() * (true - ours)).sum(-1).mean().item()
    lossy_bytes = ask("inspect", "a.kvt")["bytes"]["lossy_rows"]
    assert 0 < divergence < MOST_KL and 0 < lossy_bytes < added.source_bytes / 5


def deep_hybrid_in_bf16():
    """It has more than ten states, so that the order of their names is not that of the layers."""
    return hybrid_of_transformers(["linear_attention"] * 6 + ["full_attention"]).bfloat16()


def mamba2_hybrid():
    return tiny_transformers.build("granitemoehybrid", vocab_size=200, num_local_experts=0)


@pytest.mark.parametrize("make", [deep_hybrid_in_bf16, mamba2_hybrid])
def test_the_recurrent_states_of_transformers_are_lossy_too(make):
    model, sizes = make(), {}
    kt.train("p.kvp", model, Tokenizer(), TEXTS[:1], threads=1)
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        model(torch.tensor([IDS[:600]]), cache=cache)
    for codec in ("exact", "lossy"):
        with kvtrie.open(f"{codec}.kvt", threads=1) as archive:
            kt.save(archive, "s", model, IDS[:600], cache, codec=codec, profile="p.kvp")
            restored = kt.restore(archive, model, IDS)
        sizes[codec] = ask("inspect", f"{codec}.kvt")["bytes"]["states"]
        assert restored.get_seq_length() == 600
        for ours, theirs in zip(restored.layers, cache.layers, strict=True):
            if hasattr(theirs, "recurrent_states"):
                assert ours.conv_states[0].dtype == theirs.conv_states[0].dtype
                is_same = torch.equal(ours.recurrent_states[0], theirs.recurrent_states[0])
                assert is_same == (codec == "exact")
    assert sizes["lossy"] < sizes["exact"] / 2
    with torch.no_grad():
        true, ours = (
            model(torch.tensor([IDS[600:]]), cache=c).logits.float().log_softmax(-1)
            for c in (cache, restored)
        )
    assert 0 < (true.exp() * (true - ours)).sum(-1).mean().item() < MOST_KL


def test_a_hybrid_of_mlx_is_probed(capsys):
    model = tiny_model("lfm2", vocab_size=200)
    km.train("p.kvp", model, Tokenizer(), TEXTS, threads=1, progress=True)
    assert "probing" in stages_in(capsys.readouterr().err)
    cache = make_prompt_cache(model)
    model(mx.array([IDS[:600]]), cache=cache)
    with kvtrie.open("a.kvt") as archive:
        added = km.save(archive, "s", model, IDS[:600], cache, codec="lossy", profile="p.kvp")
        restored, rest = km.restore(archive, model, IDS)
        assert rest == IDS[600:] and km.restore(archive, model, IDS, exact=True)[1] == IDS
    logits = [model(mx.array([rest]), cache=c) for c in (cache, restored)]
    true, ours = (x - mx.logsumexp(x, -1, keepdims=True) for x in logits)
    divergence = (mx.exp(true) * (true - ours)).sum(-1).mean().item()
    lossy_bytes = ask("inspect", "a.kvt")["bytes"]["lossy_rows"]
    assert 0 < divergence < MOST_KL and 0 < lossy_bytes < added.source_bytes / 5


def test_too_few_tokens_are_refused_before_the_texts_are_run():
    model, seen = torch_model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    with pytest.raises(kvtrie.InvalidArgumentError, match=r"only 300 tokens .* at least 512"):
        kt.train("p.kvp", model, Tokenizer(), [text(1, 300)], lossy=False)
    assert sum(seen) <= 16


def test_progress_is_quiet_without_a_terminal(capsys):
    kt.train("p.kvp", torch_model(), Tokenizer(), TEXTS[:1], lossy=False, threads=1)
    assert capsys.readouterr().err == ""


def test_what_cannot_be_trained_is_refused_by_name():
    with pytest.raises(kvtrie.UnsupportedError, match="no attention layer"):
        km.train("p.kvp", tiny_model("mamba", vocab_size=200), Tokenizer(), TEXTS)
    with pytest.raises(kvtrie.UnsupportedError, match="ChunkedKVCache"):
        km.train("p.kvp", tiny_model("llama4"), Tokenizer(), TEXTS)
    with pytest.raises(kvtrie.InvalidArgumentError, match="threads"):
        kt.train("p.kvp", torch_model(), Tokenizer(), TEXTS, threads=-1)
    with pytest.raises(kvtrie.InvalidArgumentError, match="no transformers model"):
        kt.train("p.kvp", "folder", Tokenizer(), TEXTS)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=["f32", "bf16"])
def test_the_recurrent_states_of_mlx_are_lossy_too(dtype):
    model = tiny_model("granitemoehybrid", vocab_size=200, num_local_experts=None)
    model.set_dtype(dtype)
    km.train("p.kvp", model, Tokenizer(), TEXTS[:1], threads=1)
    cache = make_prompt_cache(model)
    model(mx.array([IDS[:600]]), cache=cache)
    with kvtrie.open("a.kvt") as archive:
        km.save(archive, "s", model, IDS[:600], cache, codec="lossy", profile="p.kvp")
        restored, rest = km.restore(archive, model, IDS)
    assert rest == IDS[600:]
    assert [state.dtype for state in restored[0].cache] == [state.dtype for state in cache[0].cache]
    assert not mx.array_equal(restored[0][1], cache[0][1])
    logits = [model(mx.array([rest]), cache=c).astype(mx.float32) for c in (cache, restored)]
    true, ours = (x - mx.logsumexp(x, -1, keepdims=True) for x in logits)
    assert (mx.exp(true) * (true - ours)).sum(-1).mean().item() < MOST_KL
