"""A slow decoder of kvtrie archives, written from spec/format.md and spec/model.md alone."""

from .archive import Archive
from .decoder import Decoder
from .gguf import Gguf
from .profiles import read_profile_file
from .rules import Kind, Rejected, Rule

__all__ = ["Archive", "Decoder", "Gguf", "Kind", "Rejected", "Rule", "read_profile_file"]
