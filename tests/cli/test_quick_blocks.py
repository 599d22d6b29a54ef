"""Quick blocks keep release 1.0 out, so they come only where they are asked for, and are shown."""

import numpy as np
from harness import ask, cache, kv, prose, run, unpacked, write
from safetensors.numpy import save


def is_quick(archive):
    return "quick blocks" in ask("inspect", archive)["features"]


def large_cache(name, tokens, seed):
    """Its first rows are the same for any number of tokens."""
    tensors = {}
    for layer, pair in enumerate(kv(500, seed, heads=4)):
        for role, rows in zip(("keys", "values"), pair, strict=True):
            tensors[f"layers.{layer}.{role}"] = np.ascontiguousarray(rows[..., :tokens, :])
    return write(name, save(tensors))


def test_a_copy_between_archives_with_none_makes_none():
    run("pack", "slow.kvt", large_cache("a", 500, 1), "--level", 7)
    run("pack", "quick.kvt", large_cache("b", 500, 2))
    assert not is_quick("slow.kvt") and is_quick("quick.kvt")
    assert "as it has quick blocks" in run("inspect", "quick.kvt").stdout.decode()
    run("copy", "slow.kvt", "--into", "backup.kvt")
    assert not is_quick("backup.kvt")
    run("copy", "quick.kvt", "--into", "backup.kvt")
    assert is_quick("backup.kvt") and unpacked("backup.kvt", "a") == unpacked("slow.kvt", "a")


def test_a_block_that_compaction_cuts_stays_of_its_kind():
    for level in (2, 7):
        archive = f"{level}.kvt"
        for name, tokens in (("long", 500), ("short", 400)):
            run("pack", archive, large_cache(name, tokens, 1), "--level", level)
        run("pack", archive, large_cache("other", 500, 2))
        run("remove", archive, "long", "other")
        run("compact", archive)
        assert is_quick(archive) == (level == 2)


def test_lossy_rows_are_quick_by_level_and_stay_so(tiny):
    model = tiny("llama", "--layers", "4", "--kv-heads", "4", "--heads", "4", "--head-dim", "32")
    write("text", prose(1, 1900).encode())
    run("train", "-o", "p.kvp", "--model", model, "--codec", "lossy", "text", "text")
    slot = cache(model, "s", 2, characters=1500)
    for level in (1, 6, 7):
        flags = ["--codec", "lossy", "--profile", "p.kvp", "--level", level]
        run("pack", f"{level}.kvt", slot, *flags)
        assert is_quick(f"{level}.kvt") == (level == 6)
    before = unpacked("6.kvt", "s")
    run("copy", "6.kvt", "--into", "copy.kvt")
    assert is_quick("copy.kvt")
    assert "stay in quick blocks" in run("compact", "6.kvt", "--level", 1).errors
    assert is_quick("6.kvt") and unpacked("6.kvt", "s") == before
