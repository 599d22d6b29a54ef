"""Which caches pass for a model's. A check refuses only what cannot be that model's."""

import json
import struct

import pytest
import tiny_gguf
from harness import ask, kv, refused, run, slot, write
from safetensors.numpy import save

# The slots of these tests have rows of 64 values.
PLAIN = {"block_count": 4, "embedding_length": 128, "attention.head_count": 4}
PLAIN |= {"attention.head_count_kv": 2}
CONFIG = {"num_hidden_layers": 3, "hidden_size": 128, "num_attention_heads": 4}
GROUPED = CONFIG | {"num_key_value_heads": 2}
MLA = CONFIG | {"num_key_value_heads": 4, "kv_lora_rank": 48, "qk_rope_head_dim": 16}
MLA |= {"qk_nope_head_dim": 24, "v_head_dim": 24}


def gguf(architecture, settings):
    records = {f"{architecture}.{key}": value for key, value in (PLAIN | settings).items()}
    records = {"general.architecture": architecture} | records
    tiny_gguf.write("m.gguf", [tiny_gguf.record(*item) for item in records.items()], {})
    return "m.gguf"


def folder(config):
    write("m/config.json", json.dumps({"model_type": "some"} | config).encode())
    write("m/model.safetensors", b"weights")
    return "m"


def tensors(layers=3, heads=2, channels=32):
    pairs = enumerate(kv(4, layers=layers, heads=heads, channels=channels))
    return save({f"layers.{i}.{s}": a for i, p in pairs for s, a in zip("kv", p, strict=True)})


def sections(*shapes):
    """A slot of 4 tokens, with a section for each pair of layers and width."""
    start = struct.calcsize("<4sII4i")
    return slot(4)[:start] + b"".join(slot(4, 0, *shape)[start:] for shape in shapes)


def accepted(content, model):
    run("pack", "a.kvt", write("cache", content), "--model", model, "--replace")


def refusal(content, model):
    return refused("pack", "b.kvt", write("cache", content), "--model", model, status=5)


@pytest.mark.parametrize(
    ("architecture", "settings", "own", "others"),
    [
        ("llama", {}, 4, [3, 5]),
        ("nanbeige", {"num_loops": 2}, 8, [3, 9]),
        ("nanbeige", {"num_loops": 1}, 4, [8]),
        ("inkling2_loop", {"loop.start": 1, "loop.end": 3, "loop.count": 3}, 8, [9]),
        ("later", {"loop_passes": 3}, 12, [3]),
        ("gemma4", {"attention.shared_kv_layers": 2}, 2, [1, 5]),
        ("gemma3n", {"block_count": 30}, 20, [19, 31]),
        ("mistral_large4", {"attention.kv_source_map": [0, 0, 2, 2]}, 2, [1, 5]),
    ],
)
def test_looped_and_sharing_models_have_their_own_number_of_layers(
    architecture, settings, own, others
):
    model = gguf(architecture, settings)
    accepted(slot(4, layers=own), model)
    accepted(tensors(own), model)
    assert "K rows" in refusal(slot(4, layers=own, width=96), model)
    for layers in others:
        assert f"it has {layers} layers" in refusal(slot(4, layers=layers), model)


def test_an_indexer_may_lie_between_the_sections_that_add_up():
    content = sections((1, 64), (1, 16), (3, 64))
    accepted(content, gguf("dots3note", {"attention.indexer.head_count": 2}))
    assert "5 layers" in refusal(content, gguf("llama", {}))


def test_granite_switch_has_a_layer_for_its_router():
    rows = [struct.pack("<iQ", 1, 2 * width) + bytes(8 * width) for width in (64, 64, 64, 64, 32)]
    start = slot(4, layers=5)[: struct.calcsize("<4sII4iII12iII")]
    accepted(start + b"".join(rows * 2), gguf("graniteswitch", {}))


@pytest.mark.parametrize("is_folder", [False, True])
def test_an_mla_model_has_a_cache_of_each_engines_form(is_folder):
    settings = {"block_count": 3, "attention.head_count_kv": 1, "attention.key_length": 64}
    settings |= {"attention.kv_lora_rank": 48, "rope.dimension_count": 16}
    settings |= {"attention.key_length_mla": 40}
    model = folder(MLA) if is_folder else gguf("deepseek2", settings)
    accepted(tensors(heads=1, channels=48), model)
    accepted(tensors(heads=4, channels=40), model)
    accepted(slot(4, layers=3, width=64), model)
    assert "K rows" in refusal(tensors(heads=1, channels=56), model)
    assert "4 layers" in refusal(tensors(4, heads=1, channels=48), model)


@pytest.mark.parametrize(
    ("config", "own", "other"),
    [
        (GROUPED | {"num_loops": 2}, {"layers": 6}, {"heads": 3}),
        (GROUPED | {"total_ut_steps": 4}, {"layers": 12}, {"channels": 48}),
        (CONFIG | {"multi_query": True}, {"heads": 1}, {"heads": 1, "channels": 48}),
        (CONFIG | {"num_kv_heads": 2}, {}, {"heads": 3}),
        (GROUPED | {"kv_channels": 48}, {"channels": 48}, {"channels": 40}),
        ({"text_config": GROUPED}, {"channels": 256}, {"layers": 4}),
        ({"text_config": {"num_hidden_layers": 3}}, {"heads": 5}, {"layers": 4}),
        ({"n_layer": 3, "d_model": 64}, {}, {"layers": 4}),
    ],
)
def test_a_folder_bounds_only_what_its_config_says(config, own, other):
    accepted(tensors(**own), folder(config))
    assert "was not made by" in refusal(tensors(**other), "m")


def test_a_folder_with_shared_layers_takes_llama_cpps_cache():
    accepted(slot(4, layers=2), folder(GROUPED | {"num_kv_shared_layers": 1}))
    assert "2 layers" in refusal(slot(4, layers=2), folder(GROUPED | {"num_kv_shared_layers": 0}))


def test_a_folders_fingerprint_is_that_of_release_1_0():
    (session,) = ask("pack", "a.kvt", write("cache", b"bytes"), "--model", folder(MLA))["sessions"]
    assert session["model"]["fingerprint"] == "6ebaf1d60c1093a8329508fc0e9deefb"
