"""A compressed HDF5 file is found by its tokens, and read in parts."""

import kvtrie
import numpy as np
import pytest
from harness import kv, write
from test_hdf5 import GZIP, cache, hdf5


def test_it_is_found_by_a_prefix_and_read_in_parts():
    with kvtrie.open("a.kvt") as archive:
        with pytest.warns(match="share only equal chunks"):
            archive.add("s", write("s.h5", hdf5(cache(300), **GZIP)), model=kvtrie.Model.named("m"))
        match = archive.longest_prefix([*range(200), 7, 7], model=kvtrie.Model.named("m"))
        assert match.tokens == 200
        keys, values = archive.read("s", layers=[1], tokens=slice(70, 200)).layers[1]
    assert np.array_equal(keys, kv(300)[1][0][:, 70:200])
    assert np.array_equal(values, kv(300)[1][1][:, 70:200])
