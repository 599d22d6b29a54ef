"""Projectors with random weights for the tiny models, and pictures and sounds to give them."""

import base64
import io
import struct
import wave
from pathlib import Path

import numpy as np
import tiny_gguf

WIDTH, MODEL_WIDTH, PATCH, SIDE, MEL_BANDS = 32, 256, 4, 32, 80


def switch(name):
    return tiny_gguf.text(f"clip.{name}") + struct.pack("<I?", 7, True)


def projector(kind, seed=0):
    """`gemma3` sees, `qwen2vl` sees with M-RoPE, and `qwen2a` hears. Returns the file's path."""
    random, tensors = np.random.default_rng(seed), {}
    side, sense = ("a", "audio") if kind == "qwen2a" else ("v", "vision")

    def weight(name, *shape, dtype=np.float32):
        tensors[name] = (random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(dtype)

    def linear(name, outputs, inputs):
        weight(f"{name}.weight", outputs, inputs)
        tensors[f"{name}.bias"] = np.zeros(outputs, np.float32)

    for part in ("attn_q", "attn_k", "attn_v", "attn_out"):
        linear(f"{side}.blk.0.{part}", WIDTH, WIDTH)
    linear(f"{side}.blk.0.ffn_up", 2 * WIDTH, WIDTH)
    linear(f"{side}.blk.0.ffn_down", WIDTH, 2 * WIDTH)
    for norm in ("blk.0.ln1", "blk.0.ln2", "post_ln"):
        tensors[f"{side}.{norm}.weight"] = np.ones(WIDTH, np.float32)
        tensors[f"{side}.{norm}.bias"] = np.zeros(WIDTH, np.float32)
    settings = {
        "embedding_length": WIDTH,
        "feed_forward_length": 2 * WIDTH,
        "projection_dim": MODEL_WIDTH,
        "block_count": 1,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
    }
    if kind == "qwen2a":
        settings["num_mel_bins"] = MEL_BANDS
        del tensors["a.blk.0.attn_k.bias"]
        for number, inputs in ((1, MEL_BANDS), (2, WIDTH)):
            weight(f"a.conv1d.{number}.weight", WIDTH, inputs, 3, dtype=np.float16)
            tensors[f"a.conv1d.{number}.bias"] = np.zeros((WIDTH, 1), np.float32)
        weight("a.position_embd.weight", 1500, WIDTH)
        linear("mm.a.fc", MODEL_WIDTH, WIDTH)
    else:
        settings |= {"image_size": 4 * SIDE, "patch_size": PATCH}
        settings |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
        weight("v.patch_embd.weight", WIDTH, 3, PATCH, PATCH)
    if kind == "gemma3":
        weight("v.position_embd.weight", (4 * SIDE // PATCH) ** 2, WIDTH)
        weight("mm.input_projection.weight", WIDTH, MODEL_WIDTH)
        tensors["mm.soft_emb_norm.weight"] = np.ones(WIDTH, np.float32)
    if kind == "qwen2vl":
        weight("v.patch_embd.weight.1", WIDTH, 3, PATCH, PATCH)
        linear("mm.0", 4 * WIDTH, 4 * WIDTH)
        linear("mm.2", MODEL_WIDTH, 4 * WIDTH)
    name = "qwen2vl_merger" if kind == "qwen2vl" else kind
    records = [
        tiny_gguf.record("general.architecture", "clip"),
        tiny_gguf.record("clip.projector_type", name),
        switch(f"has_{sense}_encoder"),
        switch("use_gelu"),
        *(tiny_gguf.record(f"clip.{sense}.{key}", value) for key, value in settings.items()),
    ]
    path = Path(f"{kind}-{seed}.gguf").absolute()
    tiny_gguf.write(path, records, tensors)
    return path


def picture(seed):
    """A part of a message, with a picture of four by six patches of colour."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    pixels = colours.repeat(16, axis=0).repeat(16, axis=1)
    data = base64.b64encode(b"P6\n96 64\n255\n" + pixels.tobytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/x-pixmap;base64,{data}"}}


def sound(seed):
    """A part of a message, with a second of a tone."""
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes((9000 * np.sin(np.arange(16000) * (seed + 1) / 5)).astype("<i2"))
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
