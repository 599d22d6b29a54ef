"""Writes the GGUF models that some vectors need: python tiny_model.py NAME OUT.gguf

Their bytes must never change, so they come from integers alone, and from floats that are exact.
The manifest has their hashes.
"""

import argparse
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

F32, F16, BF16 = 0, 1, 30
VOCABULARY = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
Value = int | float | str | list[int] | list[float] | list[str]


class Quantised(NamedTuple):
    values: int  # in a block
    size: int
    scales: dict[int, int]  # from the offset of each f16 to an exponent that makes weights small


QUANTISED = {
    2: Quantised(32, 18, {0: -7}),
    3: Quantised(32, 20, {0: -7, 2: -4}),
    6: Quantised(32, 22, {0: -8}),
    7: Quantised(32, 24, {0: -8, 2: -4}),
    8: Quantised(32, 34, {0: -11}),
    10: Quantised(256, 84, {80: -9, 82: -8}),
    11: Quantised(256, 110, {108: -10}),
    12: Quantised(256, 144, {0: -12, 2: -10}),
    13: Quantised(256, 176, {0: -13, 2: -10}),
    14: Quantised(256, 210, {208: -15}),
    20: Quantised(32, 18, {0: -11}),
    23: Quantised(256, 136, {0: -15}),
}


class Recipe(NamedTuple):
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head: int
    types: tuple[int, ...] = (F16,)  # of the matrices, in turn
    keys: tuple[tuple[str, Value], ...] = ()
    odd: bool = False  # few keys, every bias, and some weights that are any bits at all


MODELS = {
    "llama": Recipe("llama", 2, 64, 2, 1, 64),
    "narrow": Recipe("llama", 2, 64, 2, 1, 32),
    "qwen2": Recipe("qwen2", 2, 256, 8, 2, 32, (*QUANTISED, F32, F16, BF16)),
    "qwen3": Recipe("qwen3", 2, 64, 1, 1, 128, keys=(("rope.freq_base", 1e6),)),
    "smollm3": Recipe(
        "smollm3",
        4,
        64,
        2,
        1,
        32,
        keys=(("rope.scaling.type", "linear"), ("rope.scaling.factor", 3.0)),
    ),
    "odd": Recipe("llama", 2, 64, 2, 2, 32, keys=(("rope.scale_linear", 2.5),), odd=True),
    # One that the portable forward pass does not run.
    "yarn": Recipe("llama", 2, 64, 2, 1, 64, keys=(("rope.scaling.type", "yarn"),)),
}


def draw(seed: str, count: int, below: int) -> NDArray[np.int64]:
    """So many numbers from 0 up, by SplitMix64."""
    z = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z += np.uint64(zlib.crc32(seed.encode()))
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((z ^ z >> np.uint64(31)) % np.uint64(below)).astype(np.int64)


def tensor_data(name: str, count: int, kind: int, centre: int, spread: float) -> bytes:
    """Unless they are quantised, values within `spread`, a power of two, of `centre`."""
    if kind in QUANTISED:
        values, size, scales = QUANTISED[kind]
        blocks = draw(name, count // values * size, 256).astype(np.uint8).reshape(-1, size)
        for offset, exponent in scales.items():
            signs = 2 * draw(f"{name} sign {offset}", len(blocks), 2) - 1
            wholes = signs * (256 + draw(f"{name} {offset}", len(blocks), 256))
            numbers = (wholes * 2.0 ** (exponent - 8)).astype("<f2")
            blocks[:, offset : offset + 2] = numbers[:, None].view(np.uint8)
        return blocks.tobytes()
    steps = {F32: 2**20, F16: 2**10, BF16: 2**7}[kind]
    exact = centre + (draw(name, count, 2 * steps + 1) - steps) * (spread / steps)
    if kind == BF16:
        return (exact.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return exact.astype("<f4" if kind == F32 else "<f2").tobytes()


def tensors(recipe: Recipe) -> dict[str, tuple[tuple[int, ...], int, bytes]]:
    """Each with its shape, the input first, and its type."""
    found: dict[str, tuple[tuple[int, ...], int, bytes]] = {}
    width, q_width, kv_width = recipe.width, *(n * recipe.head for n in recipe[3:5])

    def add(name: str, shape: tuple[int, ...], kind: int, centre: int, spread: float) -> None:
        found[name] = shape, kind, tensor_data(name, math.prod(shape), kind, centre, spread)

    def matrix(name: str, inputs: int, outputs: int) -> None:
        earlier = sum(len(shape) == 2 for shape, _, _ in found.values())
        kind = recipe.types[earlier % len(recipe.types)]
        add(f"{name}.weight", (inputs, outputs), kind, 0, 16 / width if width > 64 else 0.25)

    def gains(name: str, count: int) -> None:
        add(f"{name}.weight", (count,), F32, 1, 0.5)

    matrix("token_embd", width, len(VOCABULARY))
    gains("output_norm", width)
    if recipe.architecture == "llama":
        add("rope_freqs.weight", (recipe.head // 2,), F32, 3, 2)
    else:
        matrix("output", width, len(VOCABULARY))
    for layer in range(recipe.layers):
        prefix = f"blk.{layer}."
        for name, outputs in (("attn_q", q_width), ("attn_k", kv_width), ("attn_v", kv_width)):
            matrix(prefix + name, width, outputs)
            if recipe.architecture == "qwen2":
                add(f"{prefix}{name}.bias", (outputs,), F32, 0, 0.5)
            if recipe.architecture == "qwen3" and name != "attn_v":
                gains(f"{prefix}{name}_norm", recipe.head)
        matrix(prefix + "attn_output", q_width, width)
        for name in ("ffn_gate", "ffn_up", "ffn_down"):
            matrix(prefix + name, width, width)
        for name in ("attn_norm", "ffn_norm"):
            gains(prefix + name, width)
    if recipe.odd:
        for name, (shape, _, _) in list(found.items()):
            if name.startswith("blk.") and len(shape) == 2:
                add(name.replace("weight", "bias"), shape[1:], F32, 0, 0.5)
        for name, kind in (("0.attn_q", F32), ("1.attn_k", BF16), ("1.ffn_up", F16)):
            bits = draw(name, width * width * (4 if kind == F32 else 2), 256).astype(np.uint8)
            found[f"blk.{name}.weight"] = (width, width), kind, bits.tobytes()
    return found


def metadata(name: str, recipe: Recipe) -> dict[str, Value]:
    keys: dict[str, Value] = {
        "context_length": 4096,
        "block_count": recipe.layers,
        "embedding_length": recipe.width,
        "feed_forward_length": recipe.width,
        "attention.head_count": recipe.heads,
    }
    optional: dict[str, Value] = {
        "attention.head_count_kv": recipe.kv_heads,
        "attention.key_length": recipe.head,
        "attention.value_length": recipe.head,
        "attention.layer_norm_rms_epsilon": 2.0**-17,
        "rope.dimension_count": recipe.head,
    }
    # llama.cpp, which recomputes a cache from tokens, does not load a model with no epsilon.
    keys |= {key: value for key, value in optional.items() if not recipe.odd or "epsilon" in key}
    keys |= dict(recipe.keys)
    return {
        "general.architecture": recipe.architecture,
        "general.name": name,
        **{f"{recipe.architecture}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": VOCABULARY,
        "tokenizer.ggml.scores": [0.0] * len(VOCABULARY),
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, 1],
    }


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def typed(value: Value) -> bytes:
    """GGUF's type, and then the value."""
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + string(value)
    inner = struct.pack("<I", 5) if isinstance(value[0], int) else typed(value[0])[:4]
    items = b"".join(typed(item)[4:] for item in value)
    return struct.pack("<I", 9) + inner + struct.pack("<Q", len(value)) + items


def aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % 32)


def model_bytes(name: str) -> bytes:
    keys, weights = metadata(name, MODELS[name]), tensors(MODELS[name])
    header = b"GGUF" + struct.pack("<IQQ", 3, len(weights), len(keys))
    header += b"".join(string(key) + typed(value) for key, value in keys.items())
    body = b""
    for key, (shape, kind, data) in weights.items():
        header += string(key)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, len(body))
        body += aligned(data)
    return aligned(header) + body


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    options.out.write_bytes(model_bytes(options.name))
