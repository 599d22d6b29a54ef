"""Every kind of model in transformers is restored rightly, or is a miss, or is refused by name."""

import json
import random
import subprocess
import sys
from pathlib import Path

import kvtrie
import kvtrie.transformers as kt
import numpy as np
import peft
import pytest
import tiny_transformers as tiny
import torch
import transformers
import transformers_walk as walk
from harness import ask
from tiny_transformers import inputs_of, text

NAMED = ["qwen3_5_text", "qwen3_next", "gemma4_text", "gemma3n_text", "lfm2", "granitemoehybrid"]
NAMED += ["mamba", "deepseek_v32", "llava+picture", "qwen2_vl+picture", "mllama+picture"]


@pytest.fixture
def archive():
    with kvtrie.open("a.kvt", threads=1) as opened:
        yield opened


def save(archive, model, tokens, name="s", picture=None, **more):
    inputs = inputs_of(model, tokens, picture)
    output = walk.generate(model, inputs, max_new_tokens=1)
    return kt.save(archive, name, model, output, output.cache, **{"media": inputs} | more)


def restored(archive, model, tokens, **more):
    return int(kt.restore(archive, model, tokens, **more).get_seq_length())


def test_a_sample_of_all_models_does_as_the_manual_says():
    sample = [*NAMED, "rwkv", "moshi", *random.Random(0).sample(tiny.kinds(), 20)]
    # The walk forks, which is safe only in a process that has started no threads.
    subprocess.run([sys.executable, walk.__file__, "log", *sample], check=False)
    verdicts = {
        kind: (word, why)
        for kind, word, why in map(json.loads, Path("log").read_text().splitlines())
    }
    rows = [line for line in walk.PAGE.read_text().splitlines() if line.startswith("| ")]
    for kind in sample:
        (row,) = (row for row in rows if f"`{kind}`" in row)
        assert row.startswith(f"| {walk.TITLES.get(verdicts[kind][0])}"), (kind, verdicts[kind])
    assert all(verdicts[kind][0] in walk.SUPPORTED for kind in NAMED)
    assert all(any(f"`{kind}`" in row for row in rows) for kind in tiny.kinds())


@pytest.mark.parametrize("identity", [None, "folder"])
def test_a_picture_is_restored_only_for_itself(archive, identity):
    model = tiny.build("llava+picture")
    model.save_pretrained("folder")
    ids = text(1, 9) + tiny.picture_tokens(model) + text(2, 9)
    save(archive, model, ids, "unkeyed", picture=1, media=None, identity=identity)
    assert restored(archive, model, ids, identity=identity) == 9
    save(archive, model, ids, picture=1, identity=identity)
    for picture, count in ((1, 33), (2, 9), (None, 9)):
        media = inputs_of(model, ids, picture)
        assert restored(archive, model, ids, media=media, identity=identity) == count
    # The model needs one token to run, and cannot be given a part of a picture.
    media = inputs_of(model, ids[:25], 1)
    assert restored(archive, model, ids[:25], media=media, identity=identity) == 9


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_rope_that_changes_with_the_length_is_never_mixed(archive, kind):
    rope = {"rope_type": kind, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [1.0, 1.0] + [4.0] * 6}
        rope |= {"original_max_position_embeddings": 64}
    longest = 256 if kind == "longrope" else 64
    model = tiny.build("llama", rope_parameters=rope, max_position_embeddings=longest)
    save(archive, model, text(1, 100), "long")
    save(archive, model, text(2, 40), "short")
    crossing = walk.generate(model, inputs_of(model, text(3, 60)), max_new_tokens=10)
    kt.save(archive, "crossing", model, crossing, crossing.cache)
    assert walk.continued(archive, model, text(2, 40) + text(4, 5), None) == 40
    for prompt in (text(1, 100)[:30], text(2, 40) + text(4, 50), crossing.sequences[0].tolist()):
        with pytest.warns(UserWarning, match="is not restored"):
            assert restored(archive, model, prompt) == 0
    count = walk.continued(archive, model, text(1, 100) + text(4, 5), None)
    assert count == (100 if kind == "longrope" else 0)


@pytest.mark.parametrize("kind", ["IA3", "Lora", "LoHa"])
def test_an_adapter_that_is_off_is_another_model(archive, kind):
    more = {"init_ia3_weights": False, "feedforward_modules": []} if kind == "IA3" else {}
    config = getattr(peft, f"{kind}Config")(
        target_modules=["v_proj"], task_type="CAUSAL_LM", **more
    )
    model = peft.get_peft_model(tiny.build("llama"), config).eval()
    save(archive, model, text(1, 30))
    with model.disable_adapter(), pytest.warns(UserWarning, match="begins like this prompt"):
        assert restored(archive, model, text(1, 30)) == 0
    assert walk.continued(archive, model, text(1, 30), None) == 29


def test_virtual_tokens_are_refused(archive):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with pytest.raises(kvtrie.UnsupportedError, match="virtual tokens"):
        kt.restore(archive, peft.get_peft_model(tiny.build("llama"), config), text(1, 30))


@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2"])
def test_a_setting_that_no_identity_shows_is_a_miss(archive, kind):
    model, prompt = tiny.build(kind), text(1, 30) + text(2, 5)
    save(archive, model, prompt[:30])
    assert restored(archive, model, prompt) == 30
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: output + 0.05)
    with pytest.warns(UserWarning, match="away from those that the model computes"):
        assert restored(archive, model, prompt) == 0


@pytest.mark.parametrize("kind", ["llama", "lfm2", "mamba2"])
def test_a_model_of_another_shape_under_one_name_is_a_miss(archive, kind):
    name, prompt = kvtrie.Model.named("mine"), text(1, 30) + text(2, 5)
    save(archive, tiny.build(kind), prompt[:30], identity=name)
    other = {"state_size": 32} if kind == "mamba2" else {"num_key_value_heads": 2}
    for model in (tiny.build(kind, **other), tiny.build("qwen3_5_text")):
        with pytest.warns(UserWarning, match="is not restored"):
            assert restored(archive, model, prompt, identity=name) == 0


def test_output_flags_and_wrappers_are_no_part_of_the_identity(archive):
    model = tiny.build("llama")
    save(archive, model, text(1, 30))
    model.config.output_hidden_states = True
    assert restored(archive, model, text(1, 30)) == 29
    assert restored(archive, torch.compile(model, backend="eager"), text(1, 30)) == 29
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    assert restored(archive, model, text(1, 30)) == 29


def test_large_and_tied_weights_have_the_digests_that_release_1_0_gave_them():
    model = tiny.build("llama", hidden_size=1024, intermediate_size=512, tie_word_embeddings=True)
    assert kvtrie.Model(model) and kvtrie._identity_cache.remembered_digests(model) == [
        (name, kvtrie._native.digest(weight.numpy().reshape(-1).view(np.uint8)))
        for name, weight in model.state_dict().items()
    ]


@pytest.mark.parametrize("is_ordinary", [True, False])
def test_what_release_1_0_stored_is_found(archive, is_ordinary):
    model = tiny.build("llama", output_hidden_states=not is_ordinary)
    given = model if is_ordinary else torch.compile(model, backend="eager")
    ignored = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}
    ignored |= {"torch_dtype", "pad_token_id", "bos_token_id", "eos_token_id"}
    settings = {k: v for k, v in model.config.to_dict().items() if k not in ignored}
    digests = sorted(
        (name, kvtrie._native.digest(weight.numpy().reshape(-1).view(np.uint8)))
        for name, weight in given.state_dict().items()
    )
    settings_text = json.dumps(settings | {"adapters": []}, default=str, sort_keys=True)
    former = kvtrie.Model(kvtrie._native.Model.with_id(json.dumps([settings_text, digests]), "m"))
    assert (former.fingerprint == kvtrie.Model(given).fingerprint) == is_ordinary
    save(archive, model, text(1, 30), identity=former)
    assert restored(archive, given, text(1, 30)) == 29


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "qwen3_5_text", "mamba2"])
@pytest.mark.parametrize("told", [{}, {"beams": 3}])
def test_beams_go_on_from_a_hit(archive, kind, told):
    model, prompt = tiny.build(kind), text(1, 30) + text(2, 5)
    save(archive, model, prompt[:30])
    cache = kt.restore(archive, model, prompt, **told)
    assert cache.get_seq_length() == 30
    ours, fresh = (
        walk.generate(model, inputs_of(model, prompt), c, num_beams=3) for c in (cache, None)
    )
    assert walk.distance(ours, fresh) < 1e-4
    with pytest.raises(kvtrie.InvalidArgumentError, match="3 sequences"):
        kt.save(archive, "beams", model, ours, cache)


@pytest.mark.parametrize("kind", ["lfm2", "llava+picture", "qwen2_vl+picture"])
def test_samples_go_on_from_a_hit_that_leaves_one_token(archive, kind):
    model, picture = tiny.build(kind), 1 if "+" in kind else None
    prompt = text(1, 9) + (tiny.picture_tokens(model) if picture else []) + text(2, 5)
    save(archive, model, prompt[:-1], picture=picture)
    inputs, outputs = inputs_of(model, prompt, picture), []
    cache = kt.restore(archive, model, prompt, media=inputs)
    assert cache.get_seq_length() == len(prompt) - 1
    for given, past in ((kt.inputs_for(model, cache, inputs), cache), (inputs, None)):
        torch.manual_seed(0)
        outputs.append(walk.generate(model, given, past, do_sample=True, num_return_sequences=2))
    assert walk.distance(*outputs) < 1e-4


def test_a_first_restore_runs_only_the_layers_that_differ(archive):
    model, runs = tiny.build("llama"), []
    save(archive, tiny.build("llama"), text(1, 30))
    for index, layer in enumerate(model.model.layers):
        layer.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    assert restored(archive, model, text(1, 30)) == 29 and max(runs) == 2


@pytest.mark.parametrize("layers", [[3], [0, 1, 2, 3]])
def test_a_layer_that_sees_later_tokens_is_refused_at_any_depth(archive, layers):
    model = tiny.build("llama")
    for index in layers:
        model.model.layers[index].mlp.register_forward_hook(lambda _, __, x: x + x.mean(1))
    with pytest.raises(kvtrie.UnsupportedError, match="otherwise than it does with none"):
        kt.restore(archive, model, text(1, 30))


def test_whole_windows_share_a_prefix(archive):
    model, shared = tiny.build("gemma3_text"), []
    for seed in (2, 3):
        prompt = text(1, 80) + text(seed, 40)
        cache = kt.restore(archive, model, prompt, whole_windows=True)
        output = walk.generate(model, inputs_of(model, prompt), cache)
        shared.append(kt.save(archive, str(seed), model, output, cache).shared_tokens)
    assert shared == [0, 80]
    assert walk.continued(archive, model, text(1, 80) + text(3, 40)[:20] + text(4, 5), None) == 100


def test_recurrent_states_get_the_state_codec():
    # A head of 48 x 80 is no multiple of the 128 x 128 that the codec takes if it is told nothing.
    model = tiny.build("qwen3_5_text", linear_key_head_dim=48, linear_value_head_dim=80)
    for level in (1, 6):
        with kvtrie.open(f"{level}.kvt") as archive:
            save(archive, model, text(1, 6), level=level)
            assert walk.continued(archive, model, text(1, 6) + text(2, 3), None) == 6
    plain, coded = (ask("inspect", f"{level}.kvt")["archive_bytes"] for level in (1, 6))
    assert coded < 0.8 * plain


def test_bad_input_is_named(archive):
    model, hybrid, ids = tiny.build("llama"), tiny.build("lfm2"), text(1, 30)
    cache, states = (
        walk.generate(m, inputs_of(m, ids), max_new_tokens=1).cache for m in (model, hybrid)
    )
    for call, cause in (
        (lambda: kt.restore(archive, "gpt2", ids), "no transformers model"),
        (lambda: kt.restore(archive, model, [ids, ids]), "one list"),
        (lambda: kt.restore(archive, model, ids, beams=0), "beams"),
        (lambda: kt.restore(archive, model, ids, media=[1]), "mapping"),
        (lambda: kt.restore(archive, model, ids, media={"image": object()}), "no tensor"),
        (lambda: kt.save(archive, "s", model, ids[:9], cache), "30 tokens, and 9"),
        (lambda: kt.save(archive, "s", model, ids, None), "NoneType"),
        (lambda: kt.save(archive, "s", model, ids, transformers.DynamicCache()), "empty"),
        (lambda: kt.save(archive, "s", model, ids, states), "other layers"),
        (lambda: kt.save(archive, "s", hybrid, ids, cache), "other layers"),
        (lambda: kt.save_batch(archive, ["s"], hybrid, [ids], states, [[1] * 30]), "states"),
        (lambda: kt.save_batch(archive, ["s"], model, [ids], cache, [1] * 30), "mask"),
    ):
        with pytest.raises(kvtrie.Error, match=cause):
            call()
    kt.save(archive, "s", model, [999] * 30, cache)
    with pytest.warns(UserWarning, match="fails to run"):
        assert restored(archive, model, [999] * 30) == 0
    assert restored(archive, model, []) == restored(archive, model, [5]) == 0
