"""Conversations with pictures and sound."""

import pytest
from harness import ask, prose, run
from serving import ARCHIVE, Judge, conversations, served, supervising, warnings
from tiny_media import picture, projector, sound


def chat_with(*media):
    messages = [{"role": "system", "content": prose(0, 300)}]
    for turn, medium in enumerate(media):
        question = {"type": "text", "text": prose([turn, 0], 100)}
        messages.append({"role": "user", "content": [question, medium]})
        messages.append({"role": "assistant", "content": prose([turn, 1], 60)})
    return [*messages, {"role": "user", "content": prose(9, 50)}]


def continued(messages, reply):
    turn = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "And then?"}]
    return [*messages, *turn]


@pytest.mark.parametrize(
    ("architecture", "kind", "medium"),
    [
        ("llama", "gemma3", picture),
        ("gemma3", "gemma3", picture),
        ("qwen2vl", "qwen2vl", picture),
        ("qwen35", "qwen2vl", picture),
        ("llama", "qwen2a", sound),
    ],
)
def test_media_are_restored_by_their_hashes(tiny, current, architecture, kind, medium):
    model, judge = tiny(architecture, "--layers", "3" if architecture != "gemma3" else "6"), Judge()
    flags = ("-np", "1", "-c", "4096", "--mmproj", projector(kind))
    chat = chat_with(medium(1), medium(2))
    with supervising(model, server_flags=flags) as proxy:
        first = judge.chat(proxy, chat)
        one = judge.chat(proxy, chat_with(medium(1)))
    with supervising(model, server_flags=flags) as proxy:
        assert judge.chat(proxy, continued(chat, first)).reused >= first.prefilled - 4
    with supervising(model, server_flags=flags) as proxy:
        other = judge.chat(proxy, chat_with(medium(1), medium(3)))
        # The second medium's question is longer than the last one of the chat with one medium.
        assert other.reused < one.reused + one.prefilled + 100
        if architecture in ("llama", "qwen2vl"):
            assert other.reused > one.reused + one.prefilled
        assert other.odds != pytest.approx(first.odds, abs=0.002)
    judge.check(model, *flags[2:], tolerance=0.02)
    assert not warnings()
    run("verify", ARCHIVE)
    texts = [ask("show", ARCHIVE, one["id"])["text"] for one in conversations()]
    assert max(text.count("[media]") for text in texts) == 2


def test_another_projector_gets_only_the_text_before_the_picture(tiny, current):
    model, chat = tiny("llama", "--layers", "3"), chat_with(picture(1))
    reused = []
    for seed in (0, 0, 1):
        judge, flags = Judge(), ("--mmproj", projector("gemma3", seed))
        with served(model, *flags) as proxy:
            reply = judge.chat(proxy, chat)
        reused.append(reply.reused)
    judge.check(model, *flags)
    assert reused[1] == reply.reused + reply.prefilled - 1
    assert 400 < reused[2] < reused[1] - 150
    assert "another projector" in ask("stats", ARCHIVE)["misses"][0]["reason"]


def test_a_server_that_saves_no_media_is_passed_through_with_one_line(tiny):
    flags = ("-np", "1", "--mmproj", projector("gemma3"))
    with supervising(tiny("llama"), server_flags=flags, program="llama-server") as proxy:
        first, again = (proxy.chat(chat_with(picture(1))) for _ in range(2))
    assert again.reused > first.prefilled - 4
    (line,) = [line for line in warnings() if line.startswith("kvtrie: ")]
    assert "nothing is cached of model.gguf" in line
