"""capture and resume with the real libllama, and a real llama-server as the judge."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
from harness import STATES, ask, flip, llama_server, refused, run, tokens_of, write, write_adapter

# The tiny models' tokens are bytes, so a text of n characters has n + 2: BOS and a leading space.
STORY = "".join(f"On day {day} the tide rose {day * 7 % 11} feet. " for day in range(30))
GREEDY = ["--temp", "0", "--ignore-eos", "-t", "1"]


def resume(model, *words, count=8):
    return ask("resume", "x.kvt", *words, "--model", model, "-n", count, *GREEDY)


def capture(model, name, text, *flags):
    return ask(
        "capture", "x.kvt", "--model", model, "--name", name, "--prompt", text, "-t", 1, *flags
    )


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [(name, []) for name in ("llama", "gemma3", "qwen35", "lfm2", "mamba", "deepseek2", "qwen2vl")]
    + [("llama", ["-fa", "off"]), ("llama", ["-ctk", "q8_0", "-ctv", "q4_0"])],
)
def test_a_servers_slot_restores_and_resumes_as_the_original(tiny, architecture, flags):
    model = tiny(architecture)
    with llama_server(model, "slots", *flags) as server:
        server.complete(STORY, 1)
        server.save("first")
        first = tokens_of("slots/first")
        server.complete(first + server.tokenize("Then it fell."), 1)
        server.save("longer")
        server.complete(first[:-30] + server.tokenize("It never fell."), 1)
        server.save("branch")
        more = server.tokenize("And")
        assert server.restore("first") == len(first)
        expected = server.complete(first + more, 12)["tokens"]

    run("pack", "x.kvt", "slots/first", "--model", model)
    for name, kept in (("longer", len(first)), ("branch", len(first) - 30)):
        path = Path("slots", name)
        added = ask("pack", "x.kvt", path, "--model", model)["bytes_added"]
        if architecture in ("llama", "gemma3", "deepseek2", "qwen2vl") or name == "longer":
            assert added <= new_bytes(path, len(tokens_of(path)) - kept) + path.stat().st_size / 100

    shutil.move("slots", "originals")
    run("unpack", "x.kvt", "-o", "slots")
    with llama_server(model, "slots", *flags) as server:
        assert server.restore("first") == len(first)
        reply = server.complete(first + more, 12)
    assert reply["timings"]["cache_n"] == len(first) and reply["tokens"] == expected

    result = resume(model, "first", "--prompt", "And", count=12)
    assert (result["restored_tokens"], result["prefilled_tokens"]) == (len(first), len(more))
    assert result["generated"] == expected


def new_bytes(path, tokens):
    """The raw size of so many tokens' rows, and of any recurrent state."""
    value_bytes = {"f16": 2, "f32": 4, "q8_0": 34 / 32, "q4_0": 18 / 32}
    total = 0
    for section in ask("inspect", path)["sections"]:
        for field, rows in (("k", tokens), ("v", tokens), ("states", 1)):
            for tensors in section.get(field, "none").split(" + "):
                if tensors != "none":
                    count, _, width, kind = tensors.split()
                    total += rows * int(count) * int(width) * value_bytes[kind]
    return total


def as_version_4(slot):
    """A one-section slot file as later builds write it: packed tokens, and two rotation sizes."""
    (count,) = struct.unpack_from("<I", slot, 8)
    body, tensors = 12 + 4 * count, 12 + 4 * count + 8 + 12 * count + 8
    header = struct.pack("<4sIIiII", b"qsgg", 4, count + 4, -1, 1, count)
    return header + slot[12:body] + bytes(4) + slot[body:tensors] + bytes(8) + slot[tensors:]


def test_other_layouts_are_adapted_to_the_engine(tiny):
    model = tiny("llama")
    with llama_server(model, "slots") as server:
        server.complete(STORY[:200], 1)
        server.save("a")
    write("slots/v4", as_version_4(Path("slots/a").read_bytes()))
    run("pack", "x.kvt", "slots", "--model", model)
    expected = resume(model, "a", "--prompt", "And")["generated"]
    assert resume(model, "v4", "--prompt", "And")["generated"] == expected
    assert resume(model, "v4", "--prompt", "And", "-fa", "off")["generated"] == expected


@pytest.mark.parametrize("name", sorted(path.name for path in STATES.glob("*.s*")))
def test_every_builds_file_resumes_or_is_refused_by_name(tiny, name):
    architecture = name.split("-")[1].split(".")[0]
    shape = {"gemma3": ["--window", "32"], "qwen35": ["--layers", "4"]}
    model = tiny(architecture, "--kv-heads", "1", *shape.get(architecture, ["--layers", "2"]))
    tokens = ask("pack", "x.kvt", STATES / name)["sessions"][0]["tokens"]
    words = ["resume", "x.kvt", name, "--model", model, "--prompt", "And", "-n", 2, "--json"]
    if name == "b7423-deepseek2.slot":
        assert "before llama.cpp build 7832" in run(*words, status=4).errors
        return
    result = run(*words)
    assert "never recorded" in result.errors
    assert json.loads(result.stdout)["restored_tokens"] == tokens - (name == "v0.9-llama.session")


def test_prefix_boundaries(tiny):
    model = tiny("llama")
    assert capture(model, "ten", "abcdefgh")["sessions"][0]["tokens"] == 10
    run("pack", "nothing.kvt", write("f", b"x"))
    cases = {"": 0, "a": 2, "abcdefg": 8, "abcdefgh": 9, "abcdefghi": 10, "abcXefgh": 5}
    for prompt, restored in cases.items():
        result = resume(model, "--prompt", prompt)
        fresh = ask("resume", "nothing.kvt", "--model", model, "--prompt", prompt, "-n", 8, *GREEDY)
        assert (result["restored_tokens"], fresh["restored_tokens"]) == (restored, 0)
        assert restored + result["prefilled_tokens"] == fresh["prefilled_tokens"]
        assert result["generated"] == fresh["generated"]
    assert resume(model, "ten")["generated"] == resume(model, "--prompt", "abcdefgh")["generated"]


@pytest.mark.parametrize(
    ("architecture", "near_end", "early"), [("llama", 1, 1), ("gemma3", 1, 0), ("qwen35", 0, 0)]
)
def test_capture_takes_only_a_usable_prefix(tiny, architecture, near_end, early):
    model = tiny(architecture)
    capture(model, "story", STORY)
    shutil.move("x.kvt", "moved")
    shutil.move("moved", "x.kvt")
    assert capture(model, "story", STORY)["bytes_added"] == 0
    longer = capture(model, "longer", STORY + "More.")
    assert longer["restored_tokens"] == len(STORY) + 2 and longer["prefilled_tokens"] == 5
    for kept, usable in ((len(STORY) - 10, near_end), (100, early)):
        result = resume(model, "--prompt", STORY[:kept] + "#")
        assert result["restored_tokens"] == (kept + 2) * usable


def test_a_saved_continuation_goes_on_as_one_long_run(tiny):
    model = tiny("llama")
    capture(model, "a", STORY[:100])
    whole = resume(model, "a", count=20)["generated"]
    first = resume(model, "a", "--save", "b", count=10)
    assert first["saved"]["tokens"] == 112 and first["saved"]["shared_tokens"] >= 101
    assert first["generated"] + resume(model, "b", count=10)["generated"] == whole
    assert "--replace" in refused("resume", "x.kvt", "a", "-m", model, "--save", "b", status=2)
    sampled = [
        ask("resume", "x.kvt", "a", "-m", model, "-n", 16, "--seed", seed)["generated"]
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_another_model_is_refused_with_both_fingerprints(tiny):
    model = tiny("llama")
    twin = write("other/model.gguf", model.read_bytes())
    flip(twin, -1000)
    own = capture(model, "a", STORY[:50])["sessions"][0]["model"]["fingerprint"]
    assert resume(twin, "--prompt", STORY[:50])["restored_tokens"] == 0
    other = capture(twin, "b", STORY[:50])["sessions"][0]["model"]["fingerprint"]
    error = refused("resume", "x.kvt", "a", "--model", twin, status=5)
    assert own[:16] in error and other[:16] in error
    refused("resume", "x.kvt", "a", "--model", model, "--rope-freq-base", "5000", status=5)
    refused("resume", "x.kvt", "a", "--model", model, "-ctk", "q8_0", status=5)
    assert resume(write("renamed.gguf", model.read_bytes()), "a")["restored_tokens"] == 51


def test_each_adapter_and_scale_is_an_identity(tiny):
    model = tiny("llama")
    write_adapter("a.gguf", 1)
    write_adapter("b.gguf", 2)
    uses = [[], ["--lora", "a.gguf"], ["--lora", "b.gguf"], ["--lora-scaled", "a.gguf:0.5"]]
    for number, flags in enumerate(uses):
        assert capture(model, number, STORY[:50], *flags)["sessions"][0]["shared_tokens"] == 0
    for number, flags in enumerate(uses):
        assert resume(model, "--prompt", STORY[:50], *flags)["restored_from"] == str(number)
        refused("resume", "x.kvt", (number + 1) % 4, "--model", model, *flags, status=5)


def test_rotation_is_recorded_and_followed(tiny):
    model = tiny("llama")
    quantised = ["-ctk", "q8_0", "-ctv", "q8_0"]
    for rotation in ("on", "off"):
        capture(model, rotation, STORY[:300], *quantised, "--rotation", rotation)
    assert resume(model, "on", count=4)["generated"] == resume(model, "off", count=4)["generated"]
    refused("resume", "x.kvt", "on", "--model", model, "--rotation", "off", status=5)


def test_lookup_trusts_only_what_it_is_told_to(tiny):
    model = tiny("llama")
    capture(model, "a", STORY[:50])
    run("unpack", "x.kvt", "a", "-o", "a")
    os.remove("x.kvt")
    run("pack", "x.kvt", "a")
    words = ["--prompt", STORY[:60]]
    assert "kvtrie label" in run("resume", "x.kvt", "-m", model, "-n", 1, *words).errors
    assert resume(model, *words)["restored_tokens"] == 0
    assert resume(model, *words, "--trust", "any")["restored_tokens"] == 52
    run("label", "x.kvt", "a", "--model", model)
    assert resume(model, *words)["restored_tokens"] == 52
    assert resume(model, *words, "--trust", "computed")["restored_tokens"] == 0


def test_bad_sessions_never_reach_the_engine(tiny):
    model = tiny("llama")
    capture(model, "good", STORY[:80])
    clean = resume(model, "--prompt", STORY[:400])
    capture(model, "damaged", STORY[:300])
    flip("x.kvt", os.path.getsize("x.kvt") - 20_000)
    assert "'damaged' is damaged" in refused("resume", "x.kvt", "damaged", "-m", model, status=3)
    fallback = resume(model, "--prompt", STORY[:400])
    assert (fallback["restored_from"], fallback["generated"]) == ("good", clean["generated"])

    run("unpack", "x.kvt", "good", "-o", "good")
    run("pack", "x.kvt", write("cut", Path("good").read_bytes()[:-1]), write("notes", b"text"))
    assert "truncated" in refused("resume", "x.kvt", "cut", "-m", model, status=3)
    assert "not a llama.cpp cache" in refused("resume", "x.kvt", "notes", "-m", model, status=4)
    run("pack", "x.kvt", STATES / "b9222-llama.slot", "--name", "smaller")
    assert "2 layers" in refused("resume", "x.kvt", "smaller", "-m", model, status=5)


def test_text_files_work_however_they_were_saved(tiny):
    model = tiny("llama")
    chats = [{"name": "é", "messages": [{"role": "user", "content": "one\ntwo"}]}]
    chats.append({"messages": [*chats[0]["messages"], {"role": "assistant", "content": None}]})
    lines = "\n\n".join(json.dumps(chat, ensure_ascii=False) for chat in chats) + "\n"
    for name, text, sessions in (("t.txt", "é\nb\n", ["t.txt"]), ("c.jsonl", lines, ["é", "c-3"])):
        windows = text.replace("\n", "\r\n")
        forms = [text.encode(), windows.encode("utf-8-sig"), windows.encode("utf-16")]
        results = [ask("capture", "x.kvt", "-m", model, "-f", write(name, form)) for form in forms]
        assert [session["name"] for session in results[0]["sessions"]] == sessions
        assert [result["bytes_added"] == 0 for result in results] == [False, True, True]
    words = ["capture", "new.kvt", "-m", model, "-f"]
    assert "line 2" in refused(*words, write("bad.txt", b"ok\n\xe9"), status=2)
    assert "line 4" in refused(*words, write("bad.jsonl", lines.encode() + b"{}"), status=2)
    assert "--ctx-size" in refused(*words, "t.txt", "-c", 4, status=4)
    assert not os.path.exists("new.kvt")


def test_a_resumed_session_outlives_an_idle_one(tiny):
    model = tiny("llama")
    capture(model, "a", "a" + STORY[:200])
    capture(model, "b", "b" + STORY[:200])
    for used, idle, times in (("a", "b", 1), ("b", "a", 3)):
        for _ in range(times):
            resume(model, used, count=1)
        assert ask("compact", "x.kvt", "--max-size", "800K", "--dry-run")["evicted"] == [idle]
        run("compact", "x.kvt")
