"""With the real transformers, a restored cache generates what the original does."""

import copy
import os
import struct
import subprocess
import sys

import kvtrie
import kvtrie.transformers as kt
import numpy as np
import pytest
import tiny_transformers
import torch
import transformers
from harness import ROOT, ask, run_example
from models import Tokenizer, text, torch_model


def generate(model, ids, cache, count=12, **more):
    ids = torch.tensor(ids).reshape(-1, len(ids[0]) if isinstance(ids[0], list) else len(ids))
    more.setdefault("attention_mask", torch.ones_like(ids))
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(ids, cache=cache, max_new_tokens=count, **options, **more)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_generation_from_a_restored_cache_is_the_originals(kind, dtype):
    model = torch_model(kind, dtype)
    with kvtrie.open("a.kvt") as archive:
        cache = kt.restore(archive, model, text(1, 100))
        first = generate(model, text(1, 100), cache)
        assert kt.save(archive, "chat", model, first, cache).tokens == 111
    prompt = first.sequences[0].tolist() + text(2, 9)
    with kvtrie.open("a.kvt") as archive:
        restored = kt.restore(archive, torch_model(kind, dtype), prompt)
        assert restored.get_seq_length() == 111
        ours, theirs = generate(model, prompt, restored), generate(model, prompt, cache)
        assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
        assert kt.save(archive, "next", model, ours, restored).shared_tokens == 111
        # A window that has moved on cannot be cut back.
        assert kt.restore(archive, model, prompt[:80]).get_seq_length() == (
            79 if kind == "llama" else 0
        )


def test_another_model_or_a_changed_one_finds_nothing():
    model, ids = torch_model(), text(1, 30)
    with kvtrie.open("a.kvt") as archive, torch.no_grad():
        kt.save(archive, "s", model, ids, model(torch.tensor([ids])).cache)
        assert kt.restore(archive, copy.deepcopy(model), ids).get_seq_length() == 29
        assert kt.restore(archive, torch_model(seed=1), ids).get_seq_length() == 0
        model.model.norm.weight[0] += 1
        assert kt.restore(archive, model, ids).get_seq_length() == 0
        with pytest.raises(kvtrie.ModelMismatchError):
            archive.read("s", model=model)
        with pytest.raises(kvtrie.UnsupportedError, match="StaticLayer"):
            kt.save(archive, "t", model, ids, transformers.StaticCache(model.config, 64))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_left_padded_batch_gives_sessions_that_continue(kind):
    model, prompts = torch_model(kind), [text(1, 70), text(2, 20)]
    ids = [[0] * (70 - len(prompt)) + prompt for prompt in prompts]
    mask = (torch.tensor(ids) != 0).long()
    output = generate(model, ids, None, 5, attention_mask=mask)
    with kvtrie.open("a.kvt") as archive:
        kt.save_batch(archive, ["a", "b"], model, output, output.cache, mask)
        for row, prompt in zip(output.sequences, prompts, strict=True):
            longer = row[70 - len(prompt) :].tolist()
            cache = kt.restore(archive, model, longer)
            assert cache.get_seq_length() == len(prompt) + 4
            ours, fresh = generate(model, longer, cache, 1), generate(model, longer, None, 1)
            assert torch.allclose(ours.logits[0], fresh.logits[0], atol=1e-3)


@pytest.mark.parametrize("scaling", [None, "llama3"])
def test_rope_is_undone_by_a_model_or_its_folder(scaling):
    model = torch_model()
    if scaling:
        model.config.rope_parameters |= {
            "rope_type": scaling,
            "factor": 8.0,
            "low_freq_factor": 1.0,
        }
        model.config.rope_parameters |= {
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
        model = type(model)(model.config)
    model.save_pretrained("folder")
    with kvtrie.open("a.kvt") as archive, torch.no_grad():
        kt.save(archive, "s", model, [7] * 50, model(torch.tensor([[7] * 50])).cache)
        for source in (model, "folder"):
            keys = archive.read("s", undo_rope=kvtrie.Rope.of(source)).layers[0].keys
            assert keys.std(axis=1).max() < 1e-4 < keys.std()


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_lossy_codec_keeps_to_its_quality(kind):
    model, ids = torch_model(kind), text(9, 700)
    kt.train("p.kvp", model, Tokenizer(), [text(seed, 800) for seed in range(4)], context=800)
    with kvtrie.open("a.kvt") as archive, torch.no_grad():
        cache = model(torch.tensor([ids[:600]])).cache
        added = kt.save(
            archive, "s", model, ids[:600], cache, codec="lossy", quality="medium", profile="p.kvp"
        )
        restored = kt.restore(archive, model, ids)
        assert (
            restored.get_seq_length() == 600
            and kt.restore(archive, model, ids, exact=True).get_seq_length() == 0
        )
        true, ours = (
            model(torch.tensor([ids[600:]]), cache=c).logits.log_softmax(-1)
            for c in (cache, restored)
        )
        assert 0.001 < (true.exp() * (true - ours)).sum(-1).mean() < 0.02
        assert ask("inspect", "a.kvt")["bytes"]["lossy_rows"] < added.source_bytes / 6
        low = {"codec": "lossy", "quality": "low", "profile": "p.kvp", "replace": True}
        kt.save(archive, "s", model, ids[:600], model(torch.tensor([ids[:600]])).cache, **low)
        restored = kt.restore(archive, model, ids)
        assert restored.get_seq_length() == 600
        # Lossy rows are not taken for those of other tokens.
        model(torch.tensor([ids[600:]]), cache=restored)
        assert kt.save(archive, "next", model, ids, restored).tokens == 700
        kt.save(archive, "next", model, ids, restored)
        assert archive.longest_prefix(ids, model=model, exact=True) is None


def test_a_llama_cpp_session_has_its_keys_put_in_order():
    model, ids, name = torch_model(), text(1, 30), kvtrie.Model.named("its GGUF")
    with torch.no_grad():
        layers = model(torch.tensor([ids])).cache.layers
    # A Llama GGUF pairs neighbouring channels of K, where transformers pairs the halves of a head.
    planes = [layer.keys.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2) for layer in layers]
    planes += [layer.values for layer in layers]
    cells = np.stack([np.arange(30), np.ones(30), np.zeros(30)], axis=1)
    file = struct.pack("<4sII30iII", b"qsgg", 2, 30, *ids, 1, 30) + cells.astype("<i4").tobytes()
    file += struct.pack("<II", 0, len(layers))
    for plane in planes:
        file += struct.pack("<iQ", 1, 128) + plane[0].transpose(0, 1).half().numpy().tobytes()
    with kvtrie.open("a.kvt") as archive:
        assert archive.add("s", file, model=name).format == "ggsq"
        archive.label("s", kv_heads=2)
        cache = kt.restore(archive, model, ids, identity=name)
        assert cache.get_seq_length() == 29
        ours, fresh = generate(model, ids, cache, 1), generate(model, ids, None, 1)
        assert torch.allclose(ours.logits[0], fresh.logits[0], atol=0.01)
        with pytest.warns(UserWarning, match="away from"):
            assert (
                kt.restore(archive, torch_model(seed=1), ids, identity=name).get_seq_length() == 0
            )


def test_the_sample_with_a_trained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [
        sys.executable,
        ROOT / "samples/python/chat.py",
        "a.kvt",
        name,
        "s",
        "The capital of France is",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build" / "python")}
    first, second = (
        subprocess.check_output(command, env=environment, text=True).split("\n", 1)
        for _ in range(2)
    )
    assert (first[0], second[0]) == ("restored 0 of 5 tokens", "restored 4 of 5 tokens")
    assert "Paris" in first[1] and "Paris" in second[1]


def test_the_manuals_examples():
    given = {"input_ids": torch.tensor([text(1, 300)]), "texts": [text(n, 800) for n in range(4)]}
    given["vision_model"] = seeing = tiny_transformers.build("llava+picture")
    prompt = tiny_transformers.picture_tokens(seeing) + text(2, 9)
    given["inputs"] = tiny_transformers.inputs_of(seeing, prompt, 1)
    run_example("kvtrie.transformers", model=torch_model(), tokenizer=Tokenizer(), **given)
    for archive, codec in (("chats.kvt", "exact"), ("small.kvt", "lossy")):
        (session,) = ask("list", archive)["sessions"]
        assert session["codec"] == codec and session["tokens"] > 300
