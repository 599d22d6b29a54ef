"""The same scenarios through the commands, C++ and Python must have the same outcome."""

import shutil
from pathlib import Path

import pytest
from front_ends import FRONT_ENDS, Commands, Cpp, Python, RefusedError
from harness import ask, cache, flip, names, prose, run, slot, tokens_of, unpacked, write

TEXT = prose(0, 400)
# Each of these is a longer prefix of the text than the one before, and less to be trusted.
LADDER = ["computed", "imported", "continued", "shifted"]


@pytest.fixture
def model(tiny):
    return tiny("llama", "--layers", "2")


def prefix_file(model, characters):
    run("capture", "made.kvt", "-m", model, "--name", characters, "--prompt", TEXT[:characters])
    return write(f"{characters}.bin", unpacked("made.kvt", characters))


def contents(archive):
    """All that an archive holds, but for the times at which things happened."""
    untimed = ("stored_s", "last_used_s", "stored_bytes", "own_bytes")
    return [
        {key: value for key, value in session.items() if key not in untimed}
        | {"bytes": unpacked(archive, session["name"])}
        for session in ask("inspect", archive)["sessions"]
    ]


def play(front, model, files):
    """Runs the scenarios, and returns what each step gave."""
    steps = []
    for origin, file in zip(LADDER, files, strict=False):
        front.add(origin, file, model=model)
        front.label(origin, origin)
    front.add("unused", files[-1], model=model)
    tokens = tokens_of(files[-2])

    def restore(trust):
        return front.restore(TEXT, tokens, trust, model)

    found = [restore(trust) for trust in ("computed", "imported", "lossy", "any")]
    assert found == [(o, len(tokens_of(f))) for o, f in zip(LADDER, files, strict=False)]
    front.add("unrecorded", files[4])
    assert restore("lossy")[0] == "continued"
    assert restore("any") == ("unrecorded", len(tokens_of(files[4])))

    listed = front.inspect()
    assert listed == Commands(front.path).inspect()
    assert {row[0]: row[2] for row in listed}["unused"] == "0"
    assert all(int(row[2]) > 0 for row in listed if row[0] != "unused")
    steps.append(contents(front.path))

    run("compact", front.path)
    size = Path(front.path).stat().st_size
    assert front.evict(size - 20_000, *LADDER, "unrecorded") == ["unused"]
    front.remove("imported", "shifted")
    assert front.verify() == []
    steps.append(contents(front.path))

    front.copy(f"{front.path}.some", "computed")
    front.copy_into(f"{front.path}.some")
    assert contents(f"{front.path}.some") == contents(front.path)
    front.convert("continued", f"{front.path}.tensors", "safetensors", 30, model=model)
    return [*steps, Path(f"{front.path}.tensors").read_bytes()]


def test_every_front_end_leaves_the_same_archive(model):
    files = [prefix_file(model, characters) for characters in (60, 120, 180, 240, 300, 400)]
    files.append(cache(model, "other.bin", 1, characters=200))
    outcomes = [play(front(f"{front.__name__}.kvt"), model, files) for front in FRONT_ENDS]
    assert outcomes[1] == outcomes[0]
    assert outcomes[2] == outcomes[0]


@pytest.fixture(params=FRONT_ENDS)
def front(request):
    for seed, name in enumerate("ab"):
        run("pack", "a.kvt", write(name, slot(300, seed)))
    return request.param("a.kvt")


def test_removing_takes_sidecars_along(front):
    write("c.ckpt", b"a fork's checkpoint")
    run("pack", "a.kvt", write("c", slot(10, 2)))
    assert "c.ckpt" in names("a.kvt")
    front.remove("c")
    assert names("a.kvt") == ["a", "b"]


def test_damage_is_found_and_repaired(front):
    flip("a.kvt", 20_000)
    assert front.verify() == ["a"]
    assert front.repair("saved.kvt") == ["a"]
    assert unpacked("saved.kvt", "b") == slot(300, 1)


def test_verifying_what_does_not_exist_is_an_error(front):
    with pytest.raises(RefusedError) as refusal:
        type(front)("typo.kvt").verify()
    assert refusal.value.status == 1
    assert not Path("typo.kvt").exists()


def test_a_session_of_the_model_codec_is_not_passed_on_its_checksums(front, model):
    run("pack", "a.kvt", cache(model, "m", 0, characters=40), "--codec", "model", "-m", model)
    with pytest.raises(RefusedError) as refusal:
        front.verify()
    assert refusal.value.status == 5


def cut_short(front):
    Path("a.kvt").write_bytes(Path("a.kvt").read_bytes()[:-100])
    front.remove("a")


def copy_into_another(front):
    run("pack", "b.kvt", "b", "--name", "a")
    front.copy_into("b.kvt", "a")


def copy_over_an_archive(front):
    shutil.copy("a.kvt", "b.kvt")
    front.copy("b.kvt", "a")


# Each mistake has an exit status, and a remedy in the words of the commands, C++ and Python.
MISTAKES = {
    "taken": (lambda f: f.add("a", "b"), 2, "--replace", "`replace`", "replace=True"),
    "missing": (lambda f: f.remove("c"), 2, "kvtrie list", "Store::list", "Archive.list()"),
    "too small": (lambda f: f.evict(10, "a"), 4, "--max-size", "`max_bytes`", "max_bytes="),
    "a file": (lambda f: f.copy("b"), 2, "--force", "`overwrite`", "overwrite=True"),
    "an archive": (copy_over_an_archive, 2, "--into", "Store::copy_into", "Archive.copy_into()"),
    "conflict": (copy_into_another, 2, "--replace", "`replace`", "replace=True"),
    "prefix": (lambda f: f.convert("a", "x", "ggsq3", 999), 2, "--prefix", "`prefix`", "prefix="),
    "cut short": (cut_short, 3, "kvtrie repair", "Store::repair", "Archive.repair()"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_one_kind_of_error_with_a_remedy_in_the_callers_terms(front, mistake):
    make, status, *remedies = MISTAKES[mistake]
    with pytest.raises(RefusedError) as refusal:
        make(front)
    assert refusal.value.status == status
    for other, remedy in zip([Commands, Cpp, Python], remedies, strict=True):
        assert (remedy in str(refusal.value)) == isinstance(front, other)
    assert unpacked("a.kvt", "a") == slot(300, 0)
