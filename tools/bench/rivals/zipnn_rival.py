import zipnn

from rivals.base import Rival


def rivals(element: str) -> list[Rival]:
    # It has no 8-bit integer type. Its f16 form Huffman-codes the even and the odd bytes.
    kind = "bfloat16" if element == "bf16" else "float16"
    codec = zipnn.ZipNN(input_format="byte", bytearray_dtype=kind, threads=1)
    # It reorders the bits of its input in place.
    return [Rival("ZipNN", lambda data: bytes(codec.compress(bytearray(data))), codec.decompress)]
