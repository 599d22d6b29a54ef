"""Caches that cross between transformers and llama.cpp, on tiny models that both can run."""

import torch  # isort: skip
import os
import subprocess
import types

import kvtrie
import kvtrie.engines
import kvtrie.transformers
import numpy as np
import pytest
import tiny_gguf
import tokenizers
import transformers
from harness import PROGRAM, ROOT, ask, code_blocks, prose, run
from kvtrie._engines import keys_for_transformers

TEXT = prose(1, 200)
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
GEMMA_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def twin(kind, seed=1, base=10000.0, dtype=torch.float32):
    """Returns the transformers model that has the weights of `tiny(kind)`."""
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 64, "layers": 6, "window": 64, "context": 32768}
    plain = {"dtype": "float16", "uneven": False, "experts": 0, "muted_heads": 0, "logit_scale": 1}
    flags = types.SimpleNamespace(arch=kind, seed=seed, rope_base=base, **shape, **plain)
    _, tensors = tiny_gguf.build(flags, 260)
    settings = {"vocab_size": 260, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    settings |= {"num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "eos_token_id": None}
    rope = {"rope_type": "default", "rope_theta": base}
    if kind == "gemma3":
        rope = {"full_attention": rope, "sliding_attention": rope | {"rope_theta": 10000.0}}
        settings |= {"sliding_window": 64, "query_pre_attn_scalar": 64}
    config = transformers.AutoConfig.for_model(
        "gemma3_text" if kind == "gemma3" else kind, rope_parameters=rope, **settings
    )
    names, weights = NAMES | (GEMMA_NAMES if kind == "gemma3" else {}), {}
    for name, tensor in tensors.items():
        *layer, part, ending = name.split(".")
        weight = tensor.astype(np.float32)
        if kind == "llama" and part in ("attn_q", "attn_k"):
            weight = weight.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(weight.shape)
        if kind == "gemma3" and part.endswith("norm"):
            weight = weight - 1
        place = f"model.layers.{layer[1]}" if layer else "model"
        module = "lm_head" if part == "output" else f"{place}.{names[part]}"
        weights[f"{module}.{ending}"] = torch.tensor(weight)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.load_state_dict(weights)
    return model


def tokenizer_of(first_byte=3):
    pieces = {f"<0x{byte:02X}>": first_byte + byte for byte in range(256)}
    pieces = {"<unk>": 0, "<s>": 1, "\u2581": 259} | pieces
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], byte_fallback=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture
def archive():
    with kvtrie.open("chats.kvt") as opened:
        yield opened


def capture(archive, gguf, *flags, name="chat"):
    run("capture", "chats.kvt", "--model", gguf, "--name", name, "--prompt", TEXT, "-t", 1, *flags)
    return archive.tokens(name).tolist()


@torch.no_grad()
def prefill(model, tokens, cache=None):
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    model(torch.tensor([tokens]), cache=cache)
    return cache


@torch.no_grad()
def divergence_after_restoring(archive, model, tokens, **options):
    ids = torch.tensor([[*tokens, *range(100, 116)]])
    cache = kvtrie.transformers.restore(archive, model, ids, **options)
    assert cache.get_seq_length() == len(tokens)
    ours = model(ids[:, len(tokens) :], cache=cache).logits.float().log_softmax(-1)
    truth = model(ids).logits[:, len(tokens) :].float().log_softmax(-1)
    return float((truth.exp() * (truth - ours)).sum(-1).mean())


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gemma3"])
def test_what_transformers_prefilled_is_resumed_by_llama_cpp(tiny, archive, kind):
    gguf, model = tiny(kind), twin(kind)
    tokens = capture(archive, gguf)
    words = [
        "resume",
        "chats.kvt",
        "--model",
        gguf,
        "--prompt",
        TEXT + " and",
        "--temp",
        0,
        "-n",
        8,
    ]
    truth = ask(*words, "-t", 1)
    archive.remove("chat")
    cache = kvtrie.transformers.restore(archive, model, tokens, whole_windows=True)
    kvtrie.transformers.save(archive, "text", model, tokens, prefill(model, tokens, cache))
    crossed = kvtrie.engines.to_llama_cpp(archive, "text", gguf, tokenizer_of(), flags=["-t", "1"])
    assert max(crossed.first_rows_error, crossed.last_rows_error) < 0.01
    resumed = ask(*words, "-t", 1)
    assert (resumed["restored_tokens"], resumed["text"]) == (len(tokens), truth["text"])


@pytest.mark.parametrize(
    ("kind", "dtype", "flags"),
    [
        ("llama", torch.float32, []),
        ("llama", torch.bfloat16, []),
        ("llama", torch.float32, ["-ctk", "q8_0", "-ctv", "q8_0"]),
        ("qwen3", torch.float32, ["-fa", "off"]),
        ("gemma3", torch.float32, []),
    ],
)
def test_what_llama_cpp_prefilled_is_restored_by_transformers(tiny, archive, kind, dtype, flags):
    gguf, model = tiny(kind), twin(kind, dtype=dtype)
    tokens = capture(archive, gguf, *flags)
    crossed = kvtrie.engines.to_transformers(archive, "chat", model, tokenizer_of(), source=gguf)
    assert (crossed.name, crossed.tokens) == ("chat.transformers", len(tokens))
    assert divergence_after_restoring(archive, model, tokens) < 0.001
    assert not archive.longest_prefix(tokens, model=model, exact=True).lossy
    assert kvtrie.transformers.restore(archive, model, tokens, exact=True).get_seq_length() == 0
    new = next(session for session in archive.inspect().sessions if session.name == crossed.name)
    assert (new.origin, new.labels["crossed-from"]) == ("imported", "chat")
    assert kvtrie.Model(gguf).fingerprint in new.labels["crossed-from-model"]


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_the_table_of_pairings_agrees_with_both_engines(tiny, archive, kind):
    model = twin(kind)
    own = prefill(model, capture(archive, tiny(kind)))
    for index, (keys, _) in archive.read("chat").layers.items():
        assert np.allclose(keys_for_transformers(model, keys), own.layers[index].keys[0], atol=0.05)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_restoring_under_the_identity_of_a_gguf_gives_the_right_rows(tiny, archive, kind):
    tokens = capture(archive, tiny(kind))
    assert divergence_after_restoring(archive, twin(kind), tokens, identity=tiny(kind)) < 0.001


@pytest.mark.parametrize(
    ("kind", "other", "cause"),
    [
        ("llama", {"seed": 2}, "other weights"),
        ("llama", {"base": 10200.0}, "another RoPE base"),
        ("gemma3", {"base": 1e6}, "another RoPE"),  # only in the layers that see every token
    ],
)
def test_another_model_is_refused(tiny, archive, kind, other, cause):
    capture(archive, tiny(kind))
    with pytest.raises(kvtrie.ModelMismatchError, match=cause):
        kvtrie.engines.to_transformers(
            archive, "chat", twin(kind, **other), tokenizer_of(), source=tiny(kind)
        )
    assert [session.name for session in archive] == ["chat"]


def test_what_does_not_fit_is_refused_by_name(tiny, archive):
    gguf, model, cross = tiny("llama"), twin("llama"), kvtrie.engines.to_transformers
    capture(archive, gguf)
    with pytest.raises(kvtrie.ModelMismatchError, match="to the other model"):
        cross(archive, "chat", model, tokenizer_of(first_byte=2), source=gguf)
    with pytest.raises(kvtrie.ModelMismatchError, match="was made by"):
        cross(archive, "chat", model, tokenizer_of(), source=tiny("qwen3"))
    with pytest.raises(kvtrie.InvalidArgumentError, match="no transformers model"):
        cross(archive, "chat", gguf, tokenizer_of(), source=gguf)
    model.config.rope_parameters["rope_type"] = "dynamic"
    with pytest.raises(kvtrie.UnsupportedError, match="dynamic"):
        cross(archive, "chat", model, tokenizer_of(), source=gguf)
    config = transformers.Lfm2Config(
        vocab_size=260,
        hidden_size=64,
        num_hidden_layers=2,
        full_attn_idxs=[1],
        num_attention_heads=8,
    )
    with pytest.raises(kvtrie.UnsupportedError, match="cache has a"):
        cross(archive, "chat", transformers.Lfm2ForCausalLM(config), tokenizer_of(), source=gguf)


@pytest.mark.parametrize("flags", [[], ["-ctk", "q4_0", "-ctv", "q4_0"]])
def test_a_lossy_past_is_kept(tiny, archive, flags):
    gguf, model = tiny("llama"), twin("llama")
    tokens = capture(archive, gguf, *flags)
    if not flags:
        archive.label("chat", origin="continued")
    kvtrie.engines.to_transformers(archive, "chat", model, tokenizer_of(), source=gguf)
    assert archive.longest_prefix(tokens, model=model).lossy
    assert archive.longest_prefix(tokens, model=model, exact=True) is None


def test_the_manual_runs_as_written(tiny, archive, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}:{os.environ['PATH']}")
    (tmp_path / "model.gguf").symlink_to(tiny("llama"))
    (tmp_path / "question.txt").write_text(TEXT + " Why?")
    tokenizer, page = tokenizer_of(), ROOT / "docs" / "engines.md"
    tokenizer.save_pretrained(".")
    input_ids = torch.tensor([capture(archive, "model.gguf")[:150]])
    names = {"model": twin("llama"), "tokenizer": tokenizer, "input_ids": input_ids}
    first, *others = code_blocks(page, "python")
    exec(first, names)
    subprocess.run(["sh", "-ec", *code_blocks(page, "shell")], check=True)
    assert "manual.model" in archive
    archive.remove("manual")
    exec("\n".join(others), names)
    assert "chat.transformers" in archive
    assert names["cache"].get_seq_length() == 149
