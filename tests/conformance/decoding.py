"""The two decoders, as the conformance tests call them."""

import functools
import struct
from pathlib import Path

from harness import run
from reference import Archive, Decoder, Gguf, read_profile_file
from tiny_model import model_bytes


@functools.cache
def gguf(name):
    return name and Gguf([model_bytes(name)])


def by_reference(path, model=None, salvage=False):
    """What each session decodes to, by name. A profile file is only read."""
    content = Path(path).read_bytes()
    if Path(path).suffix == ".kvp":
        return read_profile_file(content)
    archive = Archive(content, salvage)
    decoder = Decoder(archive, model)
    return {session.name.decode(): decoder.decode(session) for session in archive.sessions()}


def by_product(path, name, words=(), is_tokens=False):
    """A session of tokens is unpacked as a slot, which begins with them."""
    content = run("unpack", path, name, "-o", "-", "-t", 1, *words).stdout
    return content[12 : 12 + 4 * struct.unpack_from("<I", content, 8)[0]] if is_tokens else content
