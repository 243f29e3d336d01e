"""GGUF's files: the gguf package writes them, and its reader says what they hold."""

import os
import random
import shutil
import struct
import tracemalloc
from pathlib import Path

import gguf
import httpx2
import numpy as np
import pytest
import torch
from huggingface_hub import _tree_cache, constants

from tests.checkpoint.expect import assert_refused
from tests.checkpoint.fake_hub import MODEL
from xrun.checkpoint import TensorInfo, open_checkpoint
from xrun.checkpoint.gguf.header import parse_header
from xrun.checkpoint.gguf.names import choose_file, quants
from xrun.checkpoint.safetensors_file import BadFileError
from xrun.errors import ModelError

Type = gguf.GGMLQuantizationType
TENSORS = {
    "norm": (Type.F32, (5,)),
    "half": (Type.F16, (3, 7)),
    "wide": (Type.BF16, (2, 9)),
    "gate": (Type.Q4_K, (3, 512)),
    "pile": (Type.Q8_0, (2, 3, 64)),
}
TOKENS = ["a", "", "é漢\0", "\n"]


def write(path, tensors=TENSORS, seed=0, architecture="llama", tokens=TOKENS, align=0, **split):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, generator = gguf.GGUFWriter(path, architecture, **split), np.random.default_rng(seed)
    if align:
        writer.add_custom_alignment(align)
    writer.add_array("tokens", tokens)
    writer.add_array("scores", [0.5, -2.0])
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        getattr(writer, f"add_{kind}")(kind, 200 if kind[0] == "u" else -100)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    for name, (kind, shape) in tensors.items():
        data = generator.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}-0*")) if split else path


def write_parts(path, **options):
    return write(path, **{"split_max_tensors": 2, "small_first_shard": True} | options)


def assert_holds(checkpoint, *files):
    expected = {x.name: x for file in files for x in gguf.GGUFReader(file).tensors}
    assert checkpoint.stored.keys() == expected.keys() == TENSORS.keys()
    for name, tensor in expected.items():
        assert checkpoint.stored[name].shape == TENSORS[name][1]
        found = checkpoint.read_stored(name).view(torch.uint8).numpy()
        assert np.array_equal(found, tensor.data.view(np.uint8))


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "one" / "m-Q4_K_M.gguf")


@pytest.mark.parametrize("align", [0, 256])
def test_a_file_gives_what_the_package_reads(tmp_path, align):
    checkpoint = open_checkpoint(str(path := write(tmp_path / "m.gguf", align=align)))
    assert_holds(checkpoint, path)
    fields = gguf.GGUFReader(path).fields
    assert checkpoint.metadata == {k: x.contents() for k, x in fields.items() if k[:5] != "GGUF."}
    assert checkpoint.metadata["tokens"] == TOKENS
    assert checkpoint.stored["gate"] == TensorInfo(torch.uint8, (3, 512), 864, "Q4_K")
    dtypes = [checkpoint.read(name).dtype for name in ("norm", "half", "wide")]
    assert dtypes == [torch.float32, torch.float16, torch.bfloat16]


def test_a_split_model_opens_by_any_part_or_its_folder(tmp_path):
    parts = write_parts(tmp_path / "m-Q8_0.gguf")
    assert not gguf.GGUFReader(parts[0]).tensors
    write(tmp_path / "mmproj-F16.gguf")
    (tmp_path / "config.json").write_text("{}")
    for model in (*parts, tmp_path, f"{tmp_path}:q8_0"):
        assert_holds(checkpoint := open_checkpoint(str(model)), *parts)
        assert (checkpoint.metadata["tokens"], checkpoint.path) == (TOKENS, parts[0])


def test_a_file_needs_no_suffix(file):
    assert_holds(open_checkpoint(str(shutil.copy(file, file.with_name("sha256-0")))), file)


def test_missing_and_foreign_parts(tmp_path):
    parts = write_parts(tmp_path / "a" / "m.gguf")
    assert_refused(shutil.copy(parts[1], tmp_path / "m.gguf"), "is part 2 of 4")
    more = write_parts(tmp_path / "b" / "m.gguf", tensors=TENSORS | {"more": TENSORS["norm"]})
    shutil.copy(more[3], parts[3])
    assert_refused(parts[0], "does not belong")
    shutil.copy(parts[1], parts[3])
    assert_refused(parts[0], "in both")
    parts[2].unlink()
    assert_refused(parts[0], f"is missing {parts[2].name}")


def test_files_that_are_no_model(tmp_path):
    assert_refused(write(tmp_path / "mmproj-F16.gguf"), "vision file (mmproj), not a model")
    assert_refused(tmp_path, "mmproj")
    assert_refused(write(tmp_path / "eyes.gguf", architecture="clip"), "mmproj")
    assert_refused(tmp_path / "eye.gguf", "not found", f"Did you mean {tmp_path}/eyes.gguf?")
    os.mkfifo(tmp_path / "pipe.gguf")
    assert_refused(tmp_path / "pipe.gguf", "pipe.gguf")


def put(mark, skip, code, value):
    """Changes the number that lies `skip` bytes after `mark`."""

    def change(data):
        struct.pack_into(code, data, data.index(mark) + len(mark) + skip, value)
        return data

    return change


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda data: data[:-40], "pile lies past its end"),
        (lambda data: data[:200], "header goes on past its 200 bytes"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b"half", b"norm"), "the tensor norm twice"),
        (lambda data: data.replace(b"scores", b"tokens"), "the key tokens twice"),
        (lambda data: data.replace(b"half", b"\x1b[2J"), r"'\x1b[2J'"),
        (put(b"GGUF", 0, "<I", 4), "version 4"),
        (put(b"GGUF", 0, ">I", 3), "big-endian"),
        (put(b"GGUF", 4, "<Q", 1 << 60), "tensors"),
        (put(b"GGUF", 12, "<Q", 1 << 60), "metadata keys"),
        (put(b"GGUF", 20, "<Q", 1 << 29), "bytes for a name"),
        (put(b"tokens", 0, "<I", 13), "unknown type 13"),
        (put(b"tokens", 4, "<I", 9), "nests arrays"),
        (put(b"tokens", 8, "<Q", 1 << 29), "values for tokens"),
        (put(b"tokens", 16, "<Q", 1 << 63), "header goes on past"),
        (put(b"gate", 0, "<I", 5), "5 dimensions for gate"),
        (put(b"gate", 4, "<Q", 500), "gate cannot be Q4_K in shape [3, 500]"),
        (put(b"gate", 12, "<Q", 0), "gate cannot be"),
        (put(b"gate", 12, "<Q", (1 << 64) - 1), "gate lies past its end"),
        (put(b"gate", 20, "<I", 142), "gate as type 142"),
        (put(b"gate", 20, "<I", Type.Q8_K), "gate as Q8_K"),
        (put(b"gate", 20, "<I", Type.Q2_K), "before pile are unused"),
        (put(b"gate", 24, "<Q", 161), "gate is not aligned"),
        (put(b"gate", 24, "<Q", 128), "gate overlaps wide"),
        (put(b"pile", 32, "<Q", 1 << 62), "pile lies past its end"),
    ],
)
def test_bad_files(file, change, phrase):
    file.write_bytes(change(bytearray(file.read_bytes())))
    assert_refused(file, str(file), phrase)


def test_a_large_file_does_not_make_its_lengths_credible(file):
    file.write_bytes(put(b"tokens", 16, "<Q", 1 << 32)(bytearray(file.read_bytes())))
    os.truncate(file, 1 << 33)
    tracemalloc.start()
    assert_refused(file, "header is longer than")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_any_damage_is_refused_or_leaves_every_tensor_inside_the_file(tmp_path):
    good, generator = write(tmp_path / "m.gguf", align=32).read_bytes(), random.Random(0)
    length, passed = gguf.GGUFReader(tmp_path / "m.gguf").data_offset, 0
    for _ in range(4000):
        data = bytearray(good)
        for at in generator.sample(range(length), generator.randint(1, 3)):
            new = generator.choice([b"\0", b"\t", b"\xff" * 8, generator.randbytes(1)])
            data[at : at + generator.choice([len(new), len(new), len(new), 0])] = new
        try:
            header = parse_header(lambda at, size, data=data: data[at : at + size], len(data))
        except BadFileError:
            continue
        passed += 1
        for name, info in header.tensors.items():
            assert header.offsets[name] + info.nbytes <= header.data_bytes <= len(data)
    assert 100 < passed < 3000


def test_a_file_that_changes_is_noticed(file):
    checkpoint = open_checkpoint(str(file))
    identity, digest = checkpoint.identity, checkpoint.sample_digest()
    copy = open_checkpoint(str(shutil.copy(file, file.with_name("copy.gguf"))))
    assert (copy.sample_digest(), copy.identity != identity) == (digest, True)
    write(file.with_name("new"), seed=1).replace(file)
    for action in (checkpoint.refuse_changes, lambda: checkpoint.read("norm")):
        with pytest.raises(ModelError, match="changed after it was opened"):
            action()
    checkpoint.fetch_weights()  # The plan holds for the same header.
    assert checkpoint.sample_digest() != digest
    write(file, tokens=["b", *TOKENS[1:]])
    with pytest.raises(ModelError, match="changed after it was opened"):
        checkpoint.fetch_weights()


def test_a_file_is_mapped_only_while_a_tensor_lives(file):
    checkpoint = open_checkpoint(str(file))
    tensor = checkpoint.read("gate")
    assert str(file) in Path("/proc/self/maps").read_text()
    del tensor
    assert str(file) not in Path("/proc/self/maps").read_text()


FILES = [
    "Qwen3-4B-Q4_K_M.gguf",
    "Qwen3-4B-UD-Q4_K_M.gguf",
    "Qwen3-4B-UD-Q4_K_XL.gguf",
    "Qwen3-4B-IQ4_XS.gguf",
    "qwen3-4b.i1-q6_k.gguf",
    "Qwen3-4B-Q6_K_L.gguf",
    "BF16/Qwen3-4B-BF16-00001-of-00002.gguf",
    "BF16/Qwen3-4B-BF16-00002-of-00002.gguf",
    "Q8_0/model.gguf",
    "a-Q4_0.gguf",
    "b-Q4_0.gguf",
    "mmproj-F16.gguf",
    "mmproj-BF16.gguf",
    "mtp-Qwen3-4B-Q8_0.gguf",
    "imatrix.gguf",
]


@pytest.mark.parametrize(
    ("quant", "index"),
    {
        "q4_k_m": 0,
        "ud-Q4_K_M": 1,
        "Q4_K_XL": 2,
        "IQ4_XS": 3,
        "Q6_K": 4,
        "i1-Q6_K": 4,
        "bf16": 7,
        "Q8_0": 8,
        "a-Q4_0": 9,
        "b-Q4_0.gguf": 10,
    }.items(),
)
def test_a_quant_names_one_model(quant, index):
    assert choose_file(MODEL, FILES, quant) == FILES[index]


@pytest.mark.parametrize("quant", [None, "F16", "Q4_K", "Q4_XS", "(["])
def test_other_quants_list_the_choices(quant):
    listed = "BF16, Q8_0, IQ4_XS, Q4_K_M, Q6_K_L, UD-Q4_K_M, UD-Q4_K_XL, a-Q4_0, b-Q4_0, q6_k"
    with pytest.raises(ModelError, match=f"It has {listed}.$"):
        choose_file(MODEL, FILES, quant)


@pytest.mark.parametrize(
    ("models", "others"),
    [
        (["gpt-oss-20b-MXFP4"], ["eagle3-gpt-oss-20b-BF16", "eagle3-gpt-oss-20b-Q8_0"]),
        (
            ["Qwen3.8-27B-Q8_0", "Qwen3.8-27B-Q4_K_M"],
            ["dflash-Qwen3.8-27B-Q8_0", "dspark-Qwen3.8-27B-Q4_0", "mtp-Qwen3.8-27B-Q4_0"],
        ),
        (
            ["gemma-4-12b-it-Q8_0"],
            ["MTP/gemma-4-12b-it-Q8_0-MTP", "gemma-4-12b-DFlash-Q4_0", "g-mtp-F16"],
        ),
        (["Qwen3.5-4B-MTP-Q8_0", "Qwen3.5-4B-Q6_K-MTP", "Beagle3-7B-Q2_K"], []),
    ],
)
def test_drafters_are_not_among_the_models(models, others):
    files = [f"{name}.gguf" for name in models + others]
    found = quants(files)
    assert sorted(file for (file,) in found.values()) == sorted(files[: len(models)])
    assert all([choose_file(MODEL, files, quant)] == parts for quant, parts in found.items())
    if len(models) == 1:
        assert choose_file(MODEL, files, None) == files[0]
    with pytest.raises(ModelError, match="no GGUF model 'Q4_0'"):
        choose_file(MODEL, files, "Q4_0")


def test_an_ambiguous_quant_is_not_guessed():
    with pytest.raises(ModelError, match=r"It has a-Q4_0, b-Q4_0\.$"):
        choose_file(MODEL, FILES, "Q4_0")


@pytest.fixture
def parts(hub):
    shutil.rmtree(hub.folder)
    write(hub.folder / "m-UD-Q4_K_M.gguf", seed=1)
    write(hub.folder / "mmproj-F16.gguf")
    tokens = [f"token {number}" for number in range(20_000)]  # more than one request's worth
    return write_parts(hub.folder / "Q4_K_M" / "m-Q4_K_M.gguf", tokens=tokens)


def forget_listings(folder):
    """As in a cache that an older client made."""
    shutil.rmtree(folder.parents[1] / "trees")
    _tree_cache._IN_MEMORY_TREE_CACHE.clear()


def fetched(model):
    checkpoint = open_checkpoint(model)
    checkpoint.fetch_weights()
    return checkpoint


@pytest.mark.parametrize("ranges", [True, False])
def test_the_hub_gives_headers_first_and_then_only_the_chosen_files(hub, parts, ranges):
    hub.ranges = ranges
    checkpoint = open_checkpoint(f"{MODEL}:q4_k_m")
    assert checkpoint.metadata["tokens"][-1] == "token 19999"
    assert (checkpoint.stored.keys(), hub.downloads) == (TENSORS.keys(), [])
    checkpoint.fetch_weights()
    assert hub.downloads == [f"Q4_K_M/{part.name}" for part in parts]
    for each in (checkpoint, open_checkpoint(str(checkpoint.path))):  # as other ranks open it
        assert each.stored.keys() == TENSORS.keys()
        assert (
            each.read("norm").numpy().tobytes()
            == gguf.GGUFReader(parts[1]).tensors[0].data.tobytes()
        )


@pytest.mark.parametrize("listed", [True, False])
def test_a_cached_quant_makes_no_request(hub, parts, listed, monkeypatch):
    first = fetched(f"{MODEL}:Q4_K_M")
    if not listed:
        forget_listings(first.folder)
    hub.requests.clear()
    assert fetched(f"{MODEL}:Q4_K_M").identity == first.identity
    assert not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(f"{MODEL}:UD-Q4_K_M", "HF_HUB_OFFLINE" if listed else "It has Q4_K_M")


def test_a_partial_cache_does_not_pass_for_the_repository(hub, parts):
    folder = fetched(f"{MODEL}:UD-Q4_K_M").folder
    forget_listings(folder)
    assert open_checkpoint(f"{MODEL}:Q4_K_M").path.name == parts[0].name


def test_a_repository_lists_its_choices_or_gives_its_only_model(hub, parts):
    assert_refused(MODEL, "several GGUF models", f"{MODEL}:Q4_K_M", "Q4_K_M, UD-Q4_K_M.")
    assert_refused(f"{MODEL}:Q9", "no GGUF model 'Q9'", "Q4_K_M, UD-Q4_K_M.")
    assert not hub.downloads
    shutil.rmtree(parts[0].parent)
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.commit = "b" * 40
    assert_holds(fetched(MODEL), hub.folder / "m-UD-Q4_K_M.gguf")


def test_only_a_new_quant_moves_the_cache_to_a_new_commit(hub, parts):
    old = fetched(f"{MODEL}:Q4_K_M").folder
    hub.commit, new = "b" * 40, write(hub.folder / "m-Q8_0.gguf")
    assert_refused(f"{MODEL}:Q9", "Q8_0")
    assert fetched(f"{MODEL}:Q4_K_M").folder == old
    assert_holds(fetched(f"{MODEL}:Q8_0"), new)


def test_faults_on_the_hub(hub, parts):
    os.truncate(parts[1], parts[1].stat().st_size - 40)
    assert_refused(f"{MODEL}:Q4_K_M", "truncated", "Try another")
    hub.gated = True
    assert_refused(f"{MODEL}:UD-Q4_K_M", f"huggingface.co/{MODEL}, then")
    hub.failure = httpx2.ConnectError("refused")
    assert_refused(f"{MODEL}:UD-Q4_K_M", "cannot be reached")
    assert not hub.downloads


def test_a_quant_of_a_repository_without_gguf(hub):
    assert_refused(f"{MODEL}:Q4_K_M", "has no GGUF file")


def test_a_model_with_mtp_in_its_name_can_be_named_beside_another():
    files = ["qwen3.5-4b-mtp-q4_k_m.gguf", "qwen3.5-4b-q8_0.gguf"]
    assert choose_file("a/b", files, "Q4_K_M") == choose_file("a/b", files, files[0]) == files[0]
