"""The layouts give back what was put in. The references then hold the kernels to them."""

import pytest
import torch

from xrun.kernels.layouts.packed import FLOATS, Format, PackedWeight
from xrun.kernels.selfcheck.case_builder import CaseBuilder


@pytest.fixture
def build():
    return CaseBuilder(torch.device("cpu"))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("kind", "levels"), [("int4", 16), ("int8", 256)])
def test_integer_weights(build, kind, levels, zeros):
    weight = PackedWeight.empty(Format(kind, 64, "float16", zeros), 64, 160, build.allocate)
    codes, points = build.integers(0, levels, 64, 160), build.integers(0, levels, 64, 3)
    scales = build.normal(64, 3).half()
    weight.write(codes.byte(), scales, points)
    group = torch.arange(160) // 64
    expected = (codes - (points[:, group] if zeros else levels // 2)) * scales[:, group].float()
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16"])
def test_float_weights(build, kind):
    weight = PackedWeight.empty(Format(kind), 64, 96, build.allocate)
    values = build.normal(64, 96).to(FLOATS[kind])
    weight.write(values, None, None)
    assert torch.equal(weight.dequantize(), values.float())


def test_pages(build):
    pages = build.pages("bfloat16", 2, 24, [100, 100])
    written = build.normal(2, 2, 90, 2, 24)
    for slot, (keys, values) in enumerate(written):
        pages.write(slot, 5, keys, values)
    found = torch.stack([torch.stack(pages.read(slot, torch.arange(5, 95))) for slot in range(2)])
    assert torch.equal(found, written.bfloat16().float())
