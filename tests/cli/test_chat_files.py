"""The forms of chat files that `capture` and `train` take, and what they refuse to leave out."""

import json
import os
from pathlib import Path

import pytest
import tiny_gguf
from harness import ask, llama_server, prose, refused, run, tokens_of, write


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


TURNS = [say("user", "one\ntwo"), say("assistant", "é")]
MESSAGES = [say("system", "Be brief."), *TURNS]
CHAT = {"messages": MESSAGES}
PROMPT = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in MESSAGES)
SHAREGPT = [{"from": "human", "value": "one\ntwo"}, {"from": "gpt", "value": "é", "weight": 1}]
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
CALL = {"type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.fixture
def model(tiny):
    return tiny("llama", "--layers", "1")


def captured(model, *words, **options):
    """The tokens of each session that is stored."""
    Path("a.kvt").unlink(missing_ok=True)
    done = run("capture", "a.kvt", "-m", model, "--no-surprisal", "--json", *words, **options)
    found = {}
    for session in json.loads(done.stdout)["sessions"]:
        run("unpack", "a.kvt", session["name"], "-o", "slot", "--force")
        found[session["name"]] = tokens_of("slot")
    return found


def as_text(model, text):
    return captured(model, "--name", "text", "--prompt", text)["text"]


def test_each_form_of_a_chat_gives_the_same_prompt(model):
    forms = [
        CHAT | {"id": 7, "temperature": 0, "tools": [], "system": None},
        MESSAGES,
        {"system": "Be brief.", "messages": TURNS},
        {"system": [{"type": "text", "text": "Be "}, {"text": "brief."}], "messages": TURNS},
        {"messages": [say("developer", "Be brief."), say("user", PARTS), TURNS[1]]},
        {"messages": [*MESSAGES[:2], TURNS[1] | {"tool_calls": None, "name": ""}]},
        {"system": "Be brief.", "conversations": SHAREGPT},
        {"conversation": MESSAGES},
    ]
    found = captured(model, "-f", write("c.jsonl", lines(*forms).encode()))
    assert list(found.values()) == [as_text(model, PROMPT)] * len(forms)


def test_the_prompt_is_the_one_that_a_server_builds(model):
    chat = {"messages": [say("developer", "Be brief."), say("user", PARTS)]}
    with llama_server(model, "slots") as server:
        wanted = server.tokenize(server.call("/apply-template", chat)["prompt"], at_start=True)
    opened = chat | {"add_generation_prompt": True}
    whole, start = captured(model, "-f", write("c.jsonl", lines(opened, chat).encode())).values()
    assert whole == wanted and len(start) < len(wanted) and start == wanted[: len(start)]


@pytest.mark.parametrize(
    ("file", "text", "sessions"),
    [
        ("c.json", json.dumps([CHAT, CHAT | {"name": "b"}, MESSAGES]), ["c-1", "b", "c-3"]),
        ("c.json", json.dumps([CHAT], indent=2), ["c-1"]),
        ("c.json", json.dumps(CHAT, indent=2), ["c.json"]),
        ("c.json", json.dumps(MESSAGES, indent=2), ["c.json"]),
        ("c.json", json.dumps(CHAT, indent=2) * 2, ["c-1", "c-2"]),
        ("c.jsonl", "\n \n" + lines(*MESSAGES), ["c-3"]),
        ("c.txt", lines(CHAT) + "\n\ufeff" + lines(CHAT), ["c-1", "c-3"]),
    ],
    ids=["array", "array of one", "chat", "messages", "joined", "message lines", "other suffix"],
)
def test_each_form_of_a_file_however_it_was_saved(model, file, text, sessions):
    wanted = dict.fromkeys(sessions, as_text(model, PROMPT))
    assert captured(model, "-f", write(file, text.encode())) == wanted
    windows = ("\r\n" + text if file == "c.json" else text).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        again = ask("capture", "a.kvt", "-m", model, "-f", write(file, windows.encode(encoding)))
        assert [s["name"] for s in again["sessions"]] == sessions and again["bytes_added"] == 0


def test_standard_input_may_hold_chats(model):
    wanted = as_text(model, PROMPT)
    text = lines(CHAT | {"name": "a"}, CHAT).encode()
    assert captured(model, "-f", "-", "--name", "x", input=text) == {"x/a": wanted, "x-2": wanted}
    assert captured(model, "-f", "-", input=text.splitlines()[0]) == {"a": wanted}
    line = refused("capture", "b.kvt", "-m", model, "-f", "-", input=text, status=2)
    assert "standard input, line 2" in line and "--name" in line


@pytest.mark.parametrize(
    "text",
    [
        "[1] A note.",
        '{"messages": ["Saved", "Deleted"]}',
        '[{"from": "Ada", "value": "3"}, {"role": "user", "login": "ada"}]',
        json.dumps({"example": CHAT}),
        json.dumps(CHAT) + "\nWhat does this request ask for?",
    ],
)
def test_text_that_only_looks_like_chats_is_plain(model, text):
    assert captured(model, "-f", write("t.json", text.encode())) == {"t.json": as_text(model, text)}


def test_a_chat_may_have_only_roles_of_its_own(model):
    path = write("c.json", json.dumps([{"messages": [say("Ada", "hi")]}]).encode())
    assert captured(model, "-f", path) == {"c-1": as_text(model, "<|im_start|>Ada\nhi<|im_end|>\n")}


def test_a_prompt_is_never_a_chat(model):
    text = json.dumps(CHAT)
    assert as_text(model, text)[-2:] == [3 + byte for byte in b"]}"]


@pytest.mark.parametrize(
    ("chat", "cause", "status"),
    [
        (CHAT | {"tools": [CALL]}, '"tools"', 4),
        (CHAT | {"chat_template_kwargs": {"enable_thinking": False}}, '"chat_template_kwargs"', 4),
        (CHAT | {"enable_thinking": False}, '"enable_thinking"', 4),
        ([say("assistant", None, tool_calls=[CALL])], '"tool_calls"', 4),
        ([say("tool", "3", tool_call_id="a")], '"tool_call_id"', 4),
        ([say("assistant", "a", reasoning_content="b")], '"reasoning_content"', 4),
        ([say("user", [{"type": "image_url", "image_url": {"url": "a"}}])], '"image_url"', 4),
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, '"function_call"', 4),
        ([say("user", "cut\0short")], "message 1", 4),
        ([say("user", 3)], '"content"', 2),
        ([{"role": "user", "text": "a"}], '"content"', 2),
        (CHAT | {"conversations": SHAREGPT}, "second list", 2),
        ({"messages": []}, "one message or more", 2),
    ],
)
def test_what_cannot_be_formatted_is_named_with_its_line(model, chat, cause, status):
    path = write("c.jsonl", lines(CHAT, chat).encode())
    for words in (["capture", "a.kvt", "-f"], ["train", "-o", "p.kvp"]):
        line = refused(*words, path, "-m", model, status=status)
        assert "c.jsonl, line 2:" in line and cause in line
    assert os.listdir() == ["c.jsonl"]


def test_an_array_is_refused_at_the_line_of_the_fault(model):
    text = json.dumps([CHAT, CHAT | {"tools": [CALL]}], indent=1)
    number = text[: text.index('"tools"')].count("\n") + 1
    words = ["capture", "a.kvt", "-m", model, "--name", "x", "-f", "-"]
    assert f'line {number}: "tools"' in refused(*words, input=text.encode(), status=4)
    cut = text[: text.index('"tools"')].encode()
    assert f"line {number}: this is not JSON" in refused(*words, input=cut, status=2)
    damaged = (lines(CHAT) + "oops\n" + lines(CHAT)).encode()
    assert "line 2: this is not JSON" in refused(*words, input=damaged, status=2)
    deep = (lines(CHAT) + "[" * 100_000 + "]" * 100_000).encode()
    assert "line 2" in refused(*words, input=deep, status=2)


def test_a_role_that_the_template_passes_over_is_refused(model, monkeypatch):
    records, size = tiny_gguf.byte_vocab()
    records.append(tiny_gguf.record("tokenizer.chat_template", "vicuna"))
    monkeypatch.setattr(tiny_gguf, "byte_vocab", lambda: (records, size))
    monkeypatch.setattr("sys.argv", ["", "llama", "vicuna.gguf", "--layers", "1"])
    tiny_gguf.main()
    path = write("c.json", json.dumps([*TURNS, say("tool", "42")]).encode())
    assert "message 3" in refused("capture", "a.kvt", "-m", "vicuna.gguf", "-f", path, status=4)
    assert captured(model, "-f", path)


def test_train_reads_an_array_as_it_reads_lines(tiny):
    model = tiny("llama", "--layers", "2", "--kv-heads", "1")
    chats = [{"messages": [say("user", prose(seed, 600))]} for seed in range(2)]
    for name, text in (("c.jsonl", lines(*chats)), ("c.json", json.dumps(chats, indent=1))):
        run(
            "train",
            "-o",
            f"{name}.kvp",
            "-m",
            model,
            "--codec",
            "exact",
            write(name, text.encode()),
        )
    assert Path("c.json.kvp").read_bytes() == Path("c.jsonl.kvp").read_bytes()
