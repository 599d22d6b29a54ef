"""Uses the parts of an installed module that need other files: the trainer, and HDF5."""

import kvtrie
import numpy as np

rows = np.random.default_rng(0).standard_normal((2, 2, 2, 3000, 16)).astype("f2")
with kvtrie.open("module.kvt") as archive:
    archive.add("s", rows)
    archive.train("p.kvp")
    archive.unpack("s", "module.h5")
    assert archive.add("h", "module.h5").format == "hdf5"
    try:
        archive.unpack("missing", "missing")
    except kvtrie.Error as error:
        assert "missing" in str(error)
    else:
        raise AssertionError("a missing session was unpacked")
