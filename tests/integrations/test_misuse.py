"""A cache that is not what it is said to be is refused by name, or is a miss."""

from models import mlx_model, text, torch_model  # isort: skip
import copy
import json

import kvtrie
import kvtrie.engines
import kvtrie.mlx as km
import kvtrie.transformers as kt
import mlx.core as mx
import peft
import pytest
import tiny_transformers as tiny
import torch
import transformers
from kvtrie._arrays import TensorFile
from mlx_lm.models.cache import make_prompt_cache

START, PROMPT = text(1, 60), text(1, 60) + text(2, 9)


@pytest.fixture
def archive():
    with kvtrie.open("a.kvt", threads=1) as opened, torch.no_grad():
        yield opened


def filled(model, tokens):
    cache = transformers.DynamicCache(config=model.config)
    model(torch.tensor([tokens]), cache=cache)
    return cache


def generate(model, prompts, cache, **more):
    return model.generate(torch.tensor(prompts), cache=cache, max_new_tokens=8, **more)


def restored(archive, model, tokens, **more):
    return kt.restore(archive, model, tokens, **more).get_seq_length()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_beam_search_is_no_batch(archive, kind):
    model = tiny.build(kind)
    cache = kt.restore(archive, model, START)
    output = generate(model, [START], cache, num_beams=3, num_return_sequences=3)
    with pytest.raises(kvtrie.InvalidArgumentError, match="beam search"):
        kt.save_batch(archive, "abc", model, output, cache, torch.ones_like(output))
    with pytest.raises(kvtrie.InvalidArgumentError, match="save_batch"):
        kt.save(archive, "s", model, output, cache)


@pytest.mark.parametrize("more", [{"prompt_lookup_num_tokens": 3}, {"use_cache": False}])
def test_a_prompt_is_not_run_on_top_of_itself(archive, more):
    model = torch_model()
    kt.save(archive, "s", model, START, filled(model, START))
    with pytest.raises(kvtrie.InvalidArgumentError, match="holds already"):
        generate(model, [PROMPT], kt.restore(archive, model, PROMPT), **more)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_cache_is_not_given_to_another_prompt_of_a_batch(archive, kind):
    model = tiny.build(kind)
    kt.save(archive, "s", model, START, filled(model, START))
    prompts = [PROMPT, text(3, 60) + PROMPT[60:]]
    for beams in (1, 3):
        with pytest.raises(kvtrie.InvalidArgumentError, match=f"beams={2 * beams}"):
            generate(model, prompts, kt.restore(archive, model, PROMPT), num_beams=beams)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_wrong_token_is_refused(archive, dtype):
    model = torch_model(dtype=dtype)
    with pytest.raises(kvtrie.InvalidArgumentError, match="differ at 40"):
        kt.save(archive, "s", model, [*START[:40], 2, *START[41:]], filled(model, START))


def adapted(kind="llama", dtype=torch.float32):
    """The adapter acts only on the last layer's keys, which no restore compares."""
    settings = {
        "target_modules": ["k_proj"],
        "layers_to_transform": [3],
        "init_lora_weights": False,
    }
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(torch_model(kind, dtype), config).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_is_saved_only_under_its_adapters(archive, dtype):
    model = adapted(dtype=dtype)
    with model.disable_adapter():
        cache = kt.restore(archive, model, START)
        output = generate(model, [START], cache)
    with pytest.raises(kvtrie.ModelMismatchError, match="adapters"):
        kt.save(archive, "s", model, output, cache)
    # With an identity, the caller says whose rows they are.
    assert kt.save(archive, "named", model, output, cache, identity=kvtrie.Model.named("base"))
    with model.disable_adapter():
        kt.save(archive, "base", model, output, cache)
        cache = kt.restore(archive, model, PROMPT)
    mixed = generate(model, [PROMPT], cache)
    with pytest.raises(kvtrie.ModelMismatchError, match="adapters"):
        kt.save(archive, "s", model, mixed, cache)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_change_that_leaves_the_rows_right_does_not_stop_a_save(archive, kind):
    model, long = adapted(kind), text(4, 300)
    with model.disable_adapter():
        cache, batch = kt.restore(archive, model, long), kt.restore(archive, model, long)
    output = generate(model, [long], cache)
    assert kt.save(archive, "switched before the run", model, output, cache).tokens == 307
    mask = torch.tensor([[1] * 60, [0] * 9 + [1] * 51])
    both = generate(model, [START, START], batch, attention_mask=mask)
    assert [a.tokens for a in kt.save_batch(archive, "ab", model, both, batch, mask)] == [67, 58]
    cache = kt.restore(archive, model, output)
    assert cache.get_seq_length() == 307
    output = generate(model, output.tolist(), cache)
    merged = model.merge_and_unload()
    merged.config.note = "merged"
    kt.save(archive, "merged after the run", merged, output, cache)
    assert restored(archive, merged, output) == 315


@pytest.mark.parametrize("identity", [None, kvtrie.Model.named("mine")])
def test_a_wrong_token_is_refused_after_a_change_too(archive, identity):
    model = adapted()
    layers = [(layer.keys, layer.values) for layer in filled(model, START).layers]
    archive.add("s", layers, tokens=START, model=identity or model, continues_lossy=True)
    cache = kt.restore(archive, model, PROMPT, identity=identity)
    output = generate(model, [PROMPT], cache)
    merged, output[0, 65] = model.merge_and_unload(), 2
    with pytest.raises(kvtrie.InvalidArgumentError, match="differ at 65"):
        kt.save(archive, "next", merged, output, cache, identity=identity)


def test_a_change_in_a_window_that_cannot_be_compared_is_refused(archive):
    config = torch_model("gemma3_text").config
    config.layer_types.reverse()
    settings = {"target_modules": ["k_proj"], "layers_to_transform": [3]}
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), adapter)
    layers = [(layer.keys, layer.values) for layer in filled(model.eval(), START[:30]).layers]
    archive.add("s", layers, tokens=START[:30], model=model, continues_lossy=True)
    cache = kt.restore(archive, model, PROMPT)
    assert cache.get_seq_length() == 30
    output = generate(model, [PROMPT], cache)
    with model.disable_adapter(), pytest.raises(kvtrie.ModelMismatchError):
        kt.save(archive, "next", model, output, cache)


@pytest.mark.parametrize("is_lossy", [False, True])
def test_a_rope_that_differs_only_far_on_is_a_miss(archive, is_lossy):
    model, ids = torch_model(), text(1, 600)
    layers = [(layer.keys, layer.values) for layer in filled(model, ids).layers]
    archive.add("s", layers, tokens=ids, model=model, continues_lossy=is_lossy)
    assert restored(archive, model, [*ids, 5]) == 600
    model.model.rotary_emb.inv_freq[10:] /= 8
    with pytest.warns(UserWarning, match="is not restored"):
        assert restored(archive, model, [*ids, 5]) == 0


def test_exact_passes_over_a_crossed_session_and_what_continues_it(archive):
    model = torch_model()
    kt.save(archive, "own", model, START[:30], filled(model, START[:30]))
    kt.save(archive, "s", model, START, filled(model, START), labels={"crossed-from": "chat"})
    cache = copy.deepcopy(kt.restore(archive, model, PROMPT))
    added = kt.save(archive, "next", model, generate(model, [PROMPT], cache), cache)
    assert added.labels == {"crossed-from": "chat"}
    assert restored(archive, model, PROMPT, exact=True) == 30


def test_a_session_that_does_not_fit_hides_no_other(archive):
    model = torch_model()
    kt.save(archive, "short", model, START[:30], filled(model, START[:30]))
    rows = {i: kvtrie.Layer(x.keys, x.values) for i, x in enumerate(filled(model, START).layers)}
    for rest in ({"0": {"keys": "x"}}, {"999999999": {}}, {"0": {"other": 1}}):
        source = TensorFile(rows, [], {"transformers.attributes": json.dumps(rest)})
        archive.add("long", source, tokens=START, model=model, replace=True)
        with pytest.warns(UserWarning, match="'long' is not restored"):
            assert restored(archive, model, PROMPT) == 30


def test_a_cache_from_embeddings_is_only_for_those_who_ask(archive):
    model, embeddings = torch_model(), torch.randn(1, 69, 128)
    cache = transformers.DynamicCache(config=model.config)
    model(inputs_embeds=embeddings[:, :60], cache=cache)
    with pytest.raises(kvtrie.InvalidArgumentError, match="made_up_tokens=True"):
        kt.save(archive, "s", model, START, cache)
    # Release 1.0 saved it so.
    archive.add("old", [(x.keys, x.values) for x in cache.layers], tokens=START, model=model)
    again = kt.restore(archive, model, PROMPT, made_up_tokens=True)
    assert again.get_seq_length() == 60
    logits = model(inputs_embeds=embeddings[:, 60:], cache=again).logits
    torch.testing.assert_close(logits, model(inputs_embeds=embeddings).logits[:, 60:])
    archive.remove("old")
    ids, mask = torch.tensor([START]), torch.ones(1, 60)
    for added in (
        kt.save(archive, "longer", model, PROMPT, again),
        kt.save(archive, "s", model, START, cache, made_up_tokens=True),
        *kt.save_batch(archive, "b", model, ids, cache, mask, made_up_tokens=True),
    ):
        assert added.labels == {"made-up-tokens": "yes"}
    assert restored(archive, model, [*PROMPT, 999], made_up_tokens=True) == 69
    with pytest.warns(UserWarning, match="only with made_up_tokens=True"):
        assert restored(archive, model, PROMPT) == 0


def test_made_up_tokens_are_not_run_step_by_step(archive):
    model = tiny.build("mamba")
    kt.save(archive, "s", model, START, filled(model, START), made_up_tokens=True)
    assert restored(archive, model, PROMPT[:61], made_up_tokens=True) == 60
    with pytest.warns(UserWarning, match="token by token"):
        assert restored(archive, model, PROMPT, made_up_tokens=True) == 0


def test_an_mlx_cache_from_embeddings_is_only_for_those_who_ask(archive):
    model = mlx_model()
    cache = make_prompt_cache(model)
    model(mx.array([START]), cache=cache, input_embeddings=mx.random.normal((1, 60, 128)))
    with pytest.raises(kvtrie.InvalidArgumentError, match="made_up_tokens=True"):
        km.save(archive, "s", model, START, cache)
    km.save(archive, "s", model, START, cache, made_up_tokens=True)
    with pytest.warns(UserWarning, match="only with made_up_tokens=True"):
        assert km.restore(archive, model, PROMPT)[1] == PROMPT
    again, rest = km.restore(archive, model, PROMPT, made_up_tokens=True)
    assert rest == PROMPT[60:] and mx.array_equal(again[3].state[0], cache[3].state[0])
    assert km.save(archive, "again", model, START, again).labels == {"made-up-tokens": "yes"}


def test_bad_input_is_named(archive):
    model, other = torch_model(), mlx_model()
    cache, rows, named = make_prompt_cache(other), filled(model, START), kvtrie.Model.named("m")
    other(mx.array([START]), cache=cache)
    for call, cause in (
        (lambda: km.save(archive, "s", other, START, make_prompt_cache(other)), "empty"),
        (lambda: km.save(archive, "s", other, START, cache[:2]), "2 layers"),
        (lambda: km.save(archive, "s", other, START[:9], cache), "^the cache holds 60"),
        (lambda: km.save(archive, "s", other, [*START[:40], 2, *START[41:]], cache), "at 40"),
        (lambda: km.restore("a.kvt", other, START), "no archive"),
        (lambda: kt.restore("a.kvt", model, START), "no archive"),
        (lambda: kt.restore(archive, model, "text"), "input_ids"),
        (lambda: kt.save(archive, "s", model, {"input_ids": START}, rows), "input_ids"),
        (lambda: kt.save(archive, "s", named, START, rows, media={}), "loaded model"),
        (lambda: kvtrie.engines.to_llama_cpp(archive, "s", "m.gguf", flags="-t 1"), "list"),
        (lambda: kvtrie.open(None), "path"),
    ):
        with pytest.raises(kvtrie.InvalidArgumentError, match=cause):
            call()
    with pytest.raises(TypeError):
        kvtrie.open(None)
    assert not kvtrie._mlx_check.is_own(other, START, cache, {"kvtrie_logits": "{"}, False)
