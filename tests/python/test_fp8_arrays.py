"""Arrays of ml_dtypes' two FP8 types, through the Python package."""

import kvtrie
import ml_dtypes
import pytest
from harness import kv


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_they_come_back_in_their_type_and_give_any_prefix(dtype):
    archive = kvtrie.open("a.kvt")
    layers = kv(40, dtype=dtype)
    archive.add("a", layers, tokens=range(40))
    for (keys, values), found in zip(layers, archive.read("a").layers.values(), strict=True):
        assert found.keys.dtype == found.values.dtype == dtype
        assert (found.keys.tobytes(), found.values.tobytes()) == (keys.tobytes(), values.tobytes())
    part = archive.read("a", layers=[1], tokens=slice(5, 9)).layers[1]
    assert part.keys.tobytes() == layers[1][0][:, 5:9].tobytes()


def test_another_8_bit_float_is_refused_by_name():
    with pytest.raises(kvtrie.InvalidArgumentError, match="float8_e4m3fnuz"):
        kvtrie.open("a.kvt").add("a", kv(4, dtype=ml_dtypes.float8_e4m3fnuz))
