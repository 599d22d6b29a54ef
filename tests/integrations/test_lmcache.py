"""Chunks go through the serde, and from one process to another through the real LMCache."""

import dataclasses
import hashlib
import shutil
from pathlib import Path

import kvtrie
import kvtrie.transformers as kt
import numpy as np
import pytest
import torch
import transformers
from kvtrie import _native
from kvtrie.lmcache import Serde
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache_rig import connector, peer, valkey
from models import SHAPE, Tokenizer, text

SERDE = {"serde": {"type": "kvtrie"}}
KEY = ObjectKey(b"\x01" * 16, "model", 0)
ROWS = 256


@dataclasses.dataclass
class Memory:
    """What a serde uses of LMCache's MemoryObj."""

    tensor: torch.Tensor

    @property
    def byte_array(self):
        return self.tensor.view(torch.uint8).numpy().reshape(-1).data

    def get_shapes(self):
        return [self.tensor.shape]

    def get_dtypes(self):
        return [self.tensor.dtype]


def stored(serde, chunk, key=KEY):
    room = serde.estimate_serialized_size(MemoryLayoutDesc([chunk.shape], [chunk.dtype]))
    coded = torch.zeros(room, dtype=torch.uint8)
    return coded[: serde.serialize(Memory(chunk.contiguous()), Memory(coded), key)]


def loaded(serde, coded, like, key=KEY):
    chunk = torch.zeros(like.shape, dtype=like.dtype)
    serde.deserialize(Memory(coded), Memory(chunk), key)
    return chunk


def is_same(one, other):
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


def tiny_model(seed=0, rope_base=10_000):
    """Its keys have a bias, since those of a trained model are far from 0 on average."""
    torch.manual_seed(seed)
    rope = {"rope_type": "default", "rope_theta": rope_base}
    config = transformers.LlamaConfig(
        **SHAPE, initializer_range=0.08, attention_bias=True, rope_parameters=rope
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.k_proj.bias)
    return model


def chunks_of(model, ids, first_position=0):
    """Returns chunks x (K, V) x layers x tokens x channels."""
    positions = first_position + torch.arange(len(ids))[None]
    with torch.no_grad():
        cache = model(torch.tensor([ids]), position_ids=positions).past_key_values
    rows = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers], 1)
    return torch.stack(rows.transpose(2, 3).flatten(3).bfloat16().split(ROWS, 2))


def predictions(model, chunks, ids):
    rows = torch.cat(list(chunks), 2).float().unflatten(3, (2, -1)).permute(1, 0, 3, 2, 4)
    cache = transformers.DynamicCache([(keys[None], values[None]) for keys, values in rows])
    with torch.no_grad():
        return model(torch.tensor([ids]), past_key_values=cache).logits[0].log_softmax(-1)


def noise(dtype):
    values = torch.randn(3, 2, 4, 256, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    torch.save(values, "chunks.pt")
    return Path("chunks.pt"), values.nbytes


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def profile(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("profiles") / "tiny.kvp"
    kt.train(path, model, Tokenizer(), [text(seed, 800) for seed in range(4)], context=800)
    return str(path)


@pytest.fixture(scope="module")
def chunks(model):
    return chunks_of(model, text(9, 3 * ROWS))


@pytest.fixture(scope="module")
def lossy(profile):
    return Serde(codec="lossy", quality="medium", profile=profile)


def test_chunks_are_shared_through_valkey_and_damage_is_a_miss():
    path, size = noise(torch.bfloat16)
    with valkey() as sound, valkey() as damaged:
        adapters = [connector(server.port) | SERDE for server in (sound, damaged)]
        peer("store", adapters, path)
        keys = sorted(sound.keys())
        assert len(keys) == 3 and sum(map(sound.strlen, keys)) < 0.72 * size
        damaged.setrange(keys[0], 100_000, b"damage")
        whole, missed = peer("load", adapters, path)
    assert (whole["found"], whole["error"], missed["found"]) == (3, 0, 0)


def test_a_type_that_has_no_model_is_exact_too():
    chunk = torch.load(noise(torch.float8_e4m3fn)[0])[0]
    coded = stored(Serde(), chunk)
    assert len(coded) < 0.92 * chunk.nbytes and is_same(loaded(Serde(), coded, chunk), chunk)


def test_lossy_chunks_keep_their_quality_and_need_their_profile(model, profile, chunks):
    torch.save(chunks, "chunks.pt")
    serde = {"type": "kvtrie", "codec": "lossy", "quality": "medium", "profile": profile}
    with valkey() as server:
        adapters = [connector(server.port) | {"serde": serde}, connector(server.port) | SERDE]
        peer("store", adapters[:1], Path("chunks.pt"))
        size = sum(map(server.strlen, server.keys()))
        results = peer("load", adapters, Path("chunks.pt"))
    assert [result["found"] for result in results] == [3, 0]
    assert size < 0.4 * chunks.nbytes
    decoded = torch.load("chunks.0.pt")
    for count in (1, 2, 3):
        truth, ours = (predictions(model, one[:count], text(3, 256)) for one in (chunks, decoded))
        assert 0 < (truth.exp() * (truth - ours)).sum(-1).mean() < 0.02


def test_sinks_and_the_last_rows_stay_exact(lossy, chunks):
    first, second = (loaded(lossy, stored(lossy, chunk), chunk) for chunk in chunks[:2])
    assert is_same(first[:, :, :4], chunks[0, :, :, :4])
    assert not is_same(second[:, :, :4], chunks[1, :, :, :4])
    assert is_same(second[:, :, -16:], chunks[1, :, :, -16:])


@pytest.mark.parametrize("position", [ROWS, 100 * ROWS, 1000 * ROWS])
def test_a_far_position_costs_no_more(model, lossy, position):
    near, far = (chunks_of(model, text(9, 2 * ROWS), first)[1] for first in (0, position))
    assert len(stored(lossy, far)) < 1.02 * len(stored(lossy, near)) < 0.4 * near.nbytes


def test_keys_that_pair_neighbours_decode_to_the_same_values(lossy, chunks):
    def paired(chunk):
        keys = chunk[0].unflatten(2, (2, 2, -1)).transpose(3, 4).flatten(2)
        return torch.stack([keys, chunk[1]])

    halves, neighbours = (
        loaded(lossy, stored(lossy, chunk), chunk) for chunk in (chunks[1], paired(chunks[1]))
    )
    assert is_same(neighbours, paired(halves)) and not is_same(halves, chunks[1])


def test_a_chunk_that_does_not_fit_the_profile_stays_exact(model, lossy, chunks, caplog):
    ids = text(9, ROWS)
    for chunk in (
        chunks_of(model, ids, first_position=100)[0],
        chunks_of(tiny_model(seed=1), ids)[0],
        chunks_of(tiny_model(rope_base=1e6), ids, first_position=ROWS)[0],
        chunks[1, :, :2],
        chunks[1, :1],
        chunks[1, :, :, :3],
        chunks[1].to(torch.float8_e4m3fn),
        torch.zeros_like(chunks[1]),
    ):
        assert is_same(loaded(Serde(), stored(lossy, chunk), chunk), chunk)
    assert caplog.text.count("exactly and with no profile") == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_that_are_not_finite_stay_exact(lossy, chunks, dtype):
    chunk = chunks[1].to(dtype, copy=True)
    chunk[0, 1, 100, 5], chunk[1, 2, 200, 0] = torch.nan, torch.inf
    decoded = loaded(lossy, stored(lossy, chunk), chunk)
    assert is_same(decoded[:, :, [100, 200]], chunk[:, :, [100, 200]])
    assert (~decoded.isfinite()).sum() == 2 and not is_same(decoded, chunk)


@pytest.mark.parametrize("rows", [64, 768])
def test_chunks_of_other_sizes_use_the_profile(profile, lossy, chunks, rows):
    chunk = torch.cat(list(chunks), 2)[:, :, -rows:]
    exact = Serde(profile=profile)
    small, whole = stored(lossy, chunk), stored(exact, chunk)
    assert len(small) < len(whole) < len(stored(Serde(), chunk))
    assert is_same(loaded(exact, whole, chunk), chunk)
    usual = torch.cat([loaded(lossy, stored(lossy, one), one) for one in chunks], 2)[:, :, -rows:]
    error, usual_error = (
        (one - chunk).float().norm() for one in (loaded(lossy, small, chunk), usual)
    )
    assert error < 1.1 * usual_error


def test_a_profile_is_found_by_its_id_once_it_is_there(profile, chunks):
    coded = stored(Serde(profile={"model": profile}), chunks[1])
    Path("profiles").mkdir()
    Path("profiles/a.kvp").write_bytes(b"no profile")
    worker = Serde(profile_folder="profiles")
    with pytest.raises(kvtrie.ModelMismatchError, match="needs the profile"):
        loaded(worker, coded, chunks[1])
    shutil.copy(profile, "profiles/b.kvp")
    assert is_same(loaded(worker, coded, chunks[1]), chunks[1])
    of_another = stored(Serde(profile={"another": profile}), chunks[1])
    assert is_same(loaded(Serde(), of_another, chunks[1]), chunks[1])


def test_a_chunk_is_no_coarser_than_its_reader_allows(profile, lossy, chunks):
    coded = stored(lossy, chunks[1])
    for strict in (Serde(profile=profile), Serde(codec="lossy", profile=profile)):
        with pytest.raises(kvtrie.UnsupportedError, match="a chunk is lossy"):
            loaded(strict, coded, chunks[1])
    lenient = Serde(codec="lossy", quality="low", profile=profile)
    assert is_same(loaded(lenient, coded, chunks[1]), loaded(lossy, coded, chunks[1]))


@pytest.mark.parametrize(
    "change",
    [
        {"model_name": "another"},
        {"cache_salt": "tenant"},
        {"object_group_id": 1},
        {"kv_rank": 1},
        {"chunk_hash": b"\x02" * 16},
    ],
)
def test_a_chunk_is_bound_to_all_of_its_key(lossy, chunks, change):
    for serde in (Serde(), lossy):
        with pytest.raises(kvtrie.CorruptError, match="not the one that was asked for"):
            loaded(serde, stored(serde, chunks[1]), chunks[1], dataclasses.replace(KEY, **change))


def test_a_damaged_or_short_lossy_chunk_is_refused(lossy, chunks):
    coded = stored(lossy, chunks[1])
    for place in [*range(80), *range(80, len(coded), 997), len(coded) - 1]:
        damaged = coded.clone()
        damaged[place] ^= 1 << place % 8
        for bad in (damaged, coded[: place + 1][: len(coded) - 1]):
            with pytest.raises(kvtrie.Error):
                loaded(lossy, bad, chunks[1])


def test_a_chunk_with_the_name_that_release_1_0_gave_it_loads(lossy, chunks):
    name = f"{'01' * 16} 0 [[2, 4, 256, 64]] [torch.bfloat16]"
    coded = np.zeros(2 * chunks[1].nbytes, np.uint8)
    content = np.asarray(Memory(chunks[1]).byte_array)
    _native.ChunkCodec(7, 1).encode(name, [("bf16", 8, 256, 128)], content, coded)
    assert is_same(loaded(lossy, torch.from_numpy(coded), chunks[1]), chunks[1])


def test_a_chunk_that_the_writer_of_release_1_0_coded_loads():
    """A chunk of 1.0 is an archive of one session, which is named after its key, shape and type.

    The file is from 1.0's `kvtrie pack --level 2`. Its 4,096 bytes are a safetensors file, so that
    they were coded as rows of bf16, as the serde's were. Never make it again.
    """
    frozen = Path(__file__).with_name("release_1_0.chunk").read_bytes()
    coded = torch.frombuffer(bytearray(frozen + b"\xff" * 100), dtype=torch.uint8)
    like = torch.zeros(2, 2, 16, 32, dtype=torch.bfloat16)
    content = Memory(loaded(Serde(), coded, like)).byte_array
    assert hashlib.sha256(content).hexdigest().startswith("38cfa6f5dc37c7b5")
    with pytest.raises(kvtrie.CorruptError):
        loaded(Serde(), coded, like, ObjectKey(b"\x02" * 16, "model", 0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"level": 3}, "with a profile up to 9"),
        ({"codec": "model"}, '"exact" or "lossy"'),
        ({"codec": "lossy"}, "needs a profile"),
        ({"quality": "high"}, "needs the codec"),
        ({"codec": "lossy", "quality": "best"}, "the quality is"),
        ({"profile": 7}, "must be a path"),
        ({"profile": "absent.kvp"}, "absent.kvp"),
        ({"profile": __file__}, "test_lmcache.py"),
        ({"profile_folder": "absent"}, "must be a folder"),
    ],
)
def test_bad_options_are_refused_by_name(options, cause):
    with pytest.raises(kvtrie.Error, match=cause):
        Serde(**options)
