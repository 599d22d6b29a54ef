"""Adds cache files to an archive, and studies one in numpy. Usage: study.py ARCHIVE FILE..."""

import sys
from pathlib import Path

import kvtrie
import numpy as np

paths = [Path(word) for word in sys.argv[2:]]
with kvtrie.open(sys.argv[1]) as archive:
    for added in archive.add_many(kvtrie.NewSession(path.name, path) for path in paths):
        print(f"{added.name} shares {added.shared_tokens} of {added.tokens} tokens")
    # Only the blocks of these layers and positions are decoded.
    cache = archive.read(paths[-1].name, layers=[0, 1], tokens=slice(-16, None))
    for index, (keys, values) in cache.layers.items():
        print(f"layer {index}: K {keys.shape}, mean |V| {np.abs(values.astype(float)).mean():.3f}")
