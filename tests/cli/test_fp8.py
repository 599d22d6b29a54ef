"""Caches of FP8 values, from llama.cpp and as tensors, and the feature bit that they take."""

import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import ask, kv, llama_server, names, prose, refused, run, slot, unpacked, write

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
DTYPES = {"F8_E4M3": E4M3, "F8_E5M2": E5M2, "F32": np.float32, "I32": np.int32}
LAYERS, WIDTH = 2, 128


def rows(plane, tokens):
    """Each channel has its own mean and spread. Shorter planes are prefixes of longer ones."""
    means, spreads = np.random.default_rng(plane).uniform((-4, 0.1), (4, 1), (WIDTH, 2)).T
    noise = np.random.default_rng([1, plane]).standard_normal((tokens, WIDTH))
    return (means + spreads * noise).astype(E4M3)


def fp8_slot(tokens, transposed=False):
    """A version 4 slot file of ggml's type 43."""
    parts = [struct.pack(f"<4sII{tokens}iII", b"qsgg", 4, tokens, *range(tokens), 1, tokens)]
    parts += [struct.pack("<3i", position, 1, 0) for position in range(tokens)]
    parts.append(struct.pack("<4I", transposed, LAYERS, 0, 0))
    for plane in range(2 * LAYERS):
        if transposed and plane >= LAYERS:
            parts += [struct.pack("<iII", 43, 1, WIDTH), rows(plane, tokens).T.tobytes()]
        else:
            parts += [struct.pack("<iQ", 43, WIDTH), rows(plane, tokens).tobytes()]
    return b"".join(parts)


def safetensors(tensors):
    header, data = {}, b""
    for name, array in tensors.items():
        (dtype,) = [word for word, known in DTYPES.items() if known == array.dtype]
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def exported(archive, name, *words):
    run("unpack", archive, name, "--as", "safetensors", "-o", "out", "--force", *words)
    content = Path("out").read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    return {
        name: np.frombuffer(
            content[start:][slice(*entry["data_offsets"])], DTYPES[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in json.loads(content[8:start]).items()
        if name != "__metadata__"
    }


def features(archive):
    content = Path(archive).read_bytes()
    (bits,) = {struct.unpack_from("<I", content, at + 12)[0] for at in (0, 4096)}
    return bits


def test_a_slot_is_parsed_predicted_and_shared():
    first = ask("pack", "a.kvt", write("short", fp8_slot(600)))
    assert (first["sessions"][0]["format"], first["sessions"][0]["tokens"]) == ("ggsq", 600)
    plain = ask("pack", "plain.kvt", "short", "--level", 1)
    assert first["bytes_added"] < 0.85 * plain["bytes_added"]
    longer = ask("pack", "a.kvt", write("long", fp8_slot(650, transposed=True)))
    assert longer["sessions"][0]["shared_tokens"] == 600
    assert longer["bytes_added"] < 0.2 * first["bytes_added"]
    assert all(unpacked("a.kvt", name) == Path(name).read_bytes() for name in ("short", "long"))
    assert "f8_e4m3" in run("inspect", "long").stdout.decode()


def test_a_slot_is_cut_converted_and_read_as_tensors():
    run("pack", "a.kvt", write("s", fp8_slot(40, transposed=True)), "--kv-heads", 2)
    run("unpack", "a.kvt", "s", "--for", write("like", fp8_slot(2)), "--prefix", 25, "-o", "cut")
    assert Path("cut").read_bytes() == fp8_slot(25)
    values = exported("a.kvt", "s")["layers.1.values"]
    assert values.dtype == E4M3
    assert values.tobytes() == rows(LAYERS + 1, 40).reshape(40, 2, 64).swapaxes(0, 1).tobytes()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_tensors_are_shared_and_keep_their_type(dtype):
    def tensors(count):
        (keys, values), *_ = kv(count, layers=1, dtype=dtype)
        state = np.arange(256, dtype=np.uint8).view(dtype)
        listed = np.arange(count, dtype=np.int32)
        return {
            "layers.0.keys": keys,
            "layers.0.values": values,
            "states.0": state,
            "tokens": listed,
        }

    run("pack", "a.kvt", write("short", safetensors(tensors(30))))
    (longer,) = ask("pack", "a.kvt", write("long", safetensors(tensors(40))))["sessions"]
    assert longer["shared_tokens"] == 30 and unpacked("a.kvt", "long") == Path("long").read_bytes()
    assert safetensors(dict(sorted(exported("a.kvt", "long").items()))) == Path("long").read_bytes()

    run("unpack", "a.kvt", "long", "--as", "hdf5", "-o", "wide.h5")
    run("pack", "b.kvt", "wide.h5")
    for name, array in exported("b.kvt", "wide.h5").items():
        assert array.dtype == (np.int32 if name == "tokens" else np.float32)
        np.testing.assert_array_equal(array, tensors(40)[name].astype(array.dtype))


def test_an_archive_has_the_feature_bit_only_while_it_needs_it():
    run("pack", "a.kvt", write("f16", slot(20)))
    assert features("a.kvt") == 0
    run("pack", "a.kvt", write("fp8", fp8_slot(20)), "--name", "f16", status=2)
    assert features("a.kvt") == 0
    run("pack", "a.kvt", "fp8")
    run("pack", "a.kvt", write("more", slot(30)))
    assert features("a.kvt") == 1
    for name, wanted in (("f16", 0), ("fp8", 1)):
        run("copy", "a.kvt", name, "-o", f"{name}.kvt")
        assert features(f"{name}.kvt") == wanted
    run("compact", "a.kvt")
    assert features("a.kvt") == 1 and unpacked("a.kvt", "fp8") == fp8_slot(20)
    run("remove", "a.kvt", "fp8")
    run("compact", "a.kvt")
    assert features("a.kvt") == 0 and names("a.kvt") == ["f16", "more"]


def test_a_repair_finds_the_feature_again_when_both_slots_are_lost():
    run("pack", "a.kvt", write("fp8", fp8_slot(20)))
    content = bytearray(Path("a.kvt").read_bytes())
    content[12] = content[4096 + 12] = 0
    run("repair", write("a.kvt", content), "-o", "b.kvt")
    assert features("b.kvt") == 1 and unpacked("b.kvt", "fp8") == fp8_slot(20)


@pytest.mark.parametrize("codec", ["lossy", "model"])
def test_codecs_that_round_to_the_cache_type_store_it_exactly(codec, tiny):
    model = tiny("llama", "--layers", str(LAYERS))
    done = run("pack", "a.kvt", write("s", fp8_slot(20)), "--codec", codec, "--model", model)
    assert "'s' is stored exactly" in done.errors and unpacked("a.kvt", "s") == fp8_slot(20)


def test_a_session_of_tokens_takes_the_bit_for_its_cache_type():
    run("pack", "a.kvt", write("s", fp8_slot(20)), "--codec", "tokens")
    assert ask("list", "a.kvt")["sessions"][0]["codec"] == "tokens" and features("a.kvt") == 1


def test_a_profile_is_trained_on_fp8_rows_and_codes_them():
    run("train", "-o", "p.kvp", write("s", fp8_slot(2200)))
    run("pack", "a.kvt", write("t", fp8_slot(300)), "--profile", "p.kvp")
    assert unpacked("a.kvt", "t") == fp8_slot(300)


def test_the_linked_engine_says_that_it_lacks_the_type(tiny):
    model = tiny("llama", "--layers", str(LAYERS))
    words = ["capture", "a.kvt", "-m", model, "--name", "s", "--prompt", "tide", "-ctk"]
    assert "no cache of type f8_e4m3" in refused(*words, "f8_e4m3", status=4)
    assert "f8_e4m3" in refused(*words, "f8_e5m2", status=2)
    run("pack", "a.kvt", write("s", fp8_slot(20)), "--model", model)
    line = run("resume", "a.kvt", "s", "-m", model, "--prompt", "x", status=4).errors
    assert "no cache of type f8_e4m3" in line


def test_a_current_server_takes_back_a_prefix(tiny, current):
    model, types = tiny("llama"), ["-ctk", "f8_e4m3", "-ctv", "f8_e4m3"]
    with llama_server(model, "slots", *types, program=current) as server:
        tokens = server.tokenize(prose(1, 200), at_start=True)
        server.complete(tokens, 1)
        server.save("whole")
        run("pack", "a.kvt", "slots/whole", "--model", model)
        run("unpack", "a.kvt", "whole", "--prefix", 100, "-o", "slots/cut")
        assert server.restore("cut") == 100
        assert server.complete(tokens, 1)["timings"]["cache_n"] == 100
