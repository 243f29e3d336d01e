import json
import os
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from tests.checkpoint.expect import assert_holds, assert_refused
from xrun.checkpoint import open_checkpoint
from xrun.checkpoint.safetensors_file import DTYPES
from xrun.errors import ModelError

SAMPLE = save({"a": torch.arange(6.0).reshape(2, 3), "b": torch.arange(5, dtype=torch.int8)})


def with_header(entries, data):
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + data


def entry(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - begin], "data_offsets": [begin, end]}


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path / "model.safetensors"


def test_every_dtype_and_odd_shapes(weights):
    bits = torch.arange(48, dtype=torch.uint8).reshape(3, 16)
    tensors = {code: bits.clone().view(dtype) for code, dtype in DTYPES.items()}
    tensors |= {"BOOL": bits > 9, "scalar": torch.tensor(2.5), "empty": torch.empty(0, 4)}
    save_file(tensors, weights)
    assert_holds(open_checkpoint(str(weights.parent)), weights)


def test_an_unaligned_tensor_is_read_aligned(weights):
    values = torch.tensor([1.5, -2.0])
    for gap in range(4):
        entries = {"a": entry(0, gap), "b": entry(gap, gap + 8, "F32", [2])}
        weights.write_bytes(with_header(entries, bytes(gap) + values.numpy().tobytes()))
        found = open_checkpoint(str(weights.parent)).read("b")
        assert found.data_ptr() % 4 == 0
        assert torch.equal(found, values)


def test_a_file_is_mapped_for_as_long_as_a_tensor_lives(weights):
    def is_mapped():
        return str(weights) in Path("/proc/self/maps").read_text()

    weights.write_bytes(SAMPLE)
    checkpoint = open_checkpoint(str(weights.parent))
    row = checkpoint.read("a")[1]
    assert is_mapped()
    assert row.data_ptr() == checkpoint.read("a")[1].data_ptr()
    row.zero_()
    del row
    assert not is_mapped()
    assert weights.read_bytes() == SAMPLE


def test_a_file_that_is_larger_than_memory(weights):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    weights.write_bytes(with_header({"a": entry(0, 2), "b": entry(2, 2 + size)}, b"\7\11"))
    os.truncate(weights, weights.stat().st_size + size)
    assert open_checkpoint(str(weights.parent)).read("a").tolist() == [7, 9]


def test_a_cut_at_any_byte_is_named(weights):
    for size in range(len(SAMPLE)):
        weights.write_bytes(SAMPLE[:size])
        assert_refused(weights.parent, weights.name, "truncated", "again")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"GGUF" + bytes(60), "GGUF"),
        (b"PK\x03\x04" + bytes(60), "pickle"),
        (b"<!DOCTYPE html><html>Sign in</html>", "damaged"),
        (bytes(64), "damaged"),
        (SAMPLE + b"\0", "damaged"),
        (with_header([], b""), "damaged"),
        (
            with_header({"a": entry(0, 4), "b": entry(2, 6)}, bytes(8)),
            "invalid offset for tensor `b`",
        ),
        (with_header({"a": entry(0, 4, "F32", [2])}, bytes(4)), "invalid shape"),
        (with_header({"a": entry(0, 4, shape=[-2, -2])}, bytes(4)), "damaged"),
        (with_header({"a": entry(0, 4, "F4", [8])}, bytes(4)), "as F4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(weights, content, phrase):
    weights.write_bytes(content)
    assert_refused(weights.parent, weights.name, phrase)


def test_a_file_that_changes_after_opening(weights):
    weights.write_bytes(SAMPLE)
    checkpoint = open_checkpoint(str(weights.parent))
    for content in (SAMPLE[:-3], b""):
        weights.write_bytes(content)
        with pytest.raises(ModelError, match="changed after it was opened"):
            checkpoint.read("a")


def test_a_changed_byte_is_refused_or_read_as_safetensors_reads_it(weights):
    @settings(max_examples=200)
    @given(st.integers(0, len(SAMPLE) - 1), st.sampled_from(b'\0\xff019-.,"[]{}aIF '))
    def check(position, value):
        weights.write_bytes(SAMPLE[:position] + bytes([value]) + SAMPLE[position + 1 :])
        try:
            checkpoint = open_checkpoint(str(weights.parent))
        except ModelError:
            return
        assert_holds(checkpoint, weights)

    check()
