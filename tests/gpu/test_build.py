"""Every kernel compiles for real GPUs in its GPU shape. `make test-gpu-build` runs this."""

import json
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.real_sizes import CODER, QWEN_27B, describe, in_int4_with_head, write_sparse
from tests.tiny import HYBRID
from xrun.checkpoint import open_checkpoint
from xrun.kernels import cases, source
from xrun.kernels.backend import kernels_of, trace
from xrun.kernels.case_table import all_cases
from xrun.kernels.checking import Stage
from xrun.kernels.compiler import spirv_images
from xrun.kernels.group import Group
from xrun.kernels.memory import Workspace
from xrun.kernels.packed import Format
from xrun.kernels.runtime import find_runtime
from xrun.kernels.shape import CAUTIOUS_XE, XE
from xrun.models.families import build_model
from xrun.models.programs import Programs
from xrun.options import EngineOptions
from xrun.plan import make_plan
from xrun.quant.loader import Loader
from xrun.quant.shard import Shard

pytestmark = pytest.mark.gpu_build

CPU, META = torch.device("cpu"), torch.device("meta")
DEVICES = ["acm-g10", "pvc", "bmg-g21"]
# Depth changes no kernel, so a few layers stand for all.
HYBRID_27B = HYBRID | QWEN_27B | {"num_hidden_layers": 4}
CODER_30B = CODER | {"model_type": "qwen3_moe", "num_hidden_layers": 1}


def write_model(folder, settings, packed):
    config, tensors = describe(settings)
    (folder / "config.json").write_text(json.dumps(config))
    write_sparse(folder / "model.safetensors", in_int4_with_head(tensors) if packed else tensors)
    return open_checkpoint(str(folder))


def kernels_of_plan(checkpoint, **options):
    plan = make_plan(EngineOptions(max_model_len=4096, **options), checkpoint, card="b70")
    ranks, workspace = (
        plan.tensor_parallel_size,
        Workspace(META, plan.rounds_activations, plan.dtype),
    )
    model = build_model(Loader(checkpoint, plan.policy, META, Shard(0, ranks)))
    programs = Programs(model, plan.geometry, workspace, Group(0, ranks))
    return kernels_of(x for each in programs.extremes() for x in trace(each, XE, workspace))


def kernels_of_cases(found, shape):
    workspace = Workspace(CPU, dtype="bfloat16")
    return kernels_of(x for case in found for x in case(Stage(CPU)).lower(shape, workspace))


@pytest.fixture(scope="module")
def real_kernels(tmp_path_factory):
    hybrid = write_model(tmp_path_factory.mktemp("27b"), HYBRID_27B, packed=True)
    coder = write_model(tmp_path_factory.mktemp("coder"), CODER_30B, packed=False)
    at_load = [Format("int4", 128, "float16"), Format("e4m3", 128, "bfloat16")]
    others = [
        cases.activate,
        cases.reorder,
        *(lambda x, y=y: cases.quantize(x, y) for y in at_load),
    ]
    kernels = [
        *kernels_of_plan(hybrid),
        *kernels_of_plan(hybrid, kv_cache_dtype="fp8"),
        *kernels_of_plan(coder, quantization="fp8", dtype="half", tensor_parallel_size=4),
        *kernels_of_cases(others, XE),
    ]
    return list(dict.fromkeys(kernels))


def uses_doubles(image):
    words, at = struct.unpack(f"<{len(image) // 4}I", image), 5
    while at < len(words):
        if words[at] & 0xFFFF == 22 and words[at + 2] == 64:  # OpTypeFloat
            return True
        at += words[at] >> 16
    return False


def faults_of(image, device, folder):
    folder.mkdir()
    (folder / "kernel.spv").write_bytes(image)
    command = f"ocloc compile -spirv_input -file kernel.spv -device {device} --format zebin"
    result = subprocess.run(
        command.split(), cwd=folder, capture_output=True, text=True, check=False
    )
    log = result.stdout + result.stderr
    if "Cannot get HW Info" in log or "Could not determine device" in log:
        return None
    if result.returncode:
        return [log.strip()]
    notes = max(
        folder.iterdir(), key=lambda path: b"execution_env" in path.read_bytes()
    ).read_bytes()
    local = max(map(int, re.findall(rb"slm_size: +(\d+)", notes)), default=0)
    checks = {
        "has no notes": b"execution_env" not in notes,
        "spills registers": "spill" in log
        or bool(re.search(rb"spill_fill_space|spill_size: +[1-9]", notes)),
        "keeps an array outside registers": b"per_thread_memory_buffers" in notes,
        "uses fp64": uses_doubles(image),
        f"takes {local} bytes of local memory": local > 65536,
    }
    return [fault for fault, found in checks.items() if found]


def assert_build(kernels, device, folder):
    assert shutil.which("ocloc"), "Install ocloc. On Debian it is in the package intel-opencl-icd."
    images = spirv_images(find_runtime(), kernels)
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda x: faults_of(images[x], device, folder / x.name), images))
    if found[0] is None and device == "bmg-g21":
        pytest.skip("This ocloc does not know Battlemage.")
    assert {
        str(kernel): faults for kernel, faults in zip(images, found, strict=True) if faults != []
    } == {}


def test_the_real_models_use_every_kernel_file(real_kernels):
    files = {path.stem for path in Path(source.__file__).with_name("sycl").glob("*.cpp")}
    assert {kernel.file for kernel in real_kernels} == files


@pytest.mark.parametrize("device", DEVICES)
def test_the_kernels_of_the_27b_and_the_coder(real_kernels, device, tmp_path):
    assert_build(real_kernels, device, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [XE, CAUTIOUS_XE], ids=lambda shape: shape.name)
def test_the_whole_case_table(shape, device, tmp_path):
    assert_build(kernels_of_cases(all_cases().values(), shape), device, tmp_path)


def test_a_spill_is_noticed(tmp_path):
    case = lambda stage: cases.matmul(stage, Format("bfloat16"), False, False, 1)  # noqa: E731
    with pytest.raises(AssertionError, match="spills"):
        assert_build(kernels_of_cases([case], replace(XE, rows=20)), "acm-g10", tmp_path)
