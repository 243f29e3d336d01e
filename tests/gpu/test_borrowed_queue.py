"""The GPU's shape and checks, on a CPU queue that someone else owns, as torch.xpu owns its own."""

import ctypes
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch

import xrun
from tests.support.drive import answer, assert_same_logits, logits, prompt, start
from tests.support.oracle import reference_logits, reference_tokens
from xrun.errors import ModelError, RunError
from xrun.kernels import ops
from xrun.kernels.config import CAUTIOUS_XE, XE
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.layouts.packed import Format
from xrun.kernels.ops import matmul
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.toolchain import find_compiler, refuse_two_runtimes
from xrun.kernels.selfcheck import case_builder as builder
from xrun.kernels.selfcheck.comparison import check
from xrun.options import DEFAULT_MODEL

CPU = torch.device("cpu")
OWNER = """
#include <sycl/sycl.hpp>
extern "C" sycl::queue* make() {
  return new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order{});
}
extern "C" void* allocate(sycl::queue* queue, size_t size) {
  return sycl::malloc_shared(size, *queue);
}
"""


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    prefix, path = open_queue(CPU).runtime.prefix, tmp_path_factory.mktemp("owner") / "owner.so"
    flags = ["-std=c++17", "-w", "-shared", "-fPIC", f"-I{prefix}/include", f"-L{prefix}/lib"]
    command = [*find_compiler(), *flags, "-xc++", "-", "-lsycl", "-o", path]
    subprocess.run(command, input=OWNER, text=True, check=True)
    library = ctypes.CDLL(str(path))
    library.make.restype = library.allocate.restype = ctypes.c_void_p
    library.allocate.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library, library.make()


def borrow(owner, config=XE):
    own = open_queue(CPU)
    queue = Queue(own.runtime, own.launcher, CPU, lambda: owner[1])
    return SyclBackend(queue, config, Workspace(CPU))


@pytest.mark.parametrize("config", [XE, pytest.param(CAUTIOUS_XE, marks=pytest.mark.full)])
def test_a_hybrid_with_drafts_gives_transformers_tokens(trained, owner, config):
    """The prompt has a chunk for torch's matmul and attention, a second one, and a short rest."""
    tokens = trained.passage[:150]
    engine = start(trained.folder, using=borrow(owner, config), max_num_batched_tokens=70)
    assert_same_logits(logits(engine, prompt(9)), reference_logits(trained.folder, prompt(9)))
    assert answer(engine, tokens, 12) == reference_tokens(trained.folder, tokens, 12)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.full)])
def test_many_rows_in_16_bits_and_in_several_tiles(owner, monkeypatch, dtype):
    monkeypatch.setattr(matmul, "_TILE_WEIGHTS", 1)
    backend, format = borrow(owner), Format("int4", 96, "bfloat16", zeros=True)
    assert (
        check(lambda build: ops.Matmul.case(build, format, True, True, 67, dtype=dtype), backend)
        is None
    )
    attention = partial(ops.PagedAttention.case, kind="e4m3", size=128, sharing=4, gated=True)
    assert check(partial(attention, ranges=builder.PROMPT, dtype=dtype), backend) is None


def test_a_recording_refuses_memory_that_is_not_the_devices(owner):
    def on_device(*config):
        memory = (ctypes.c_float * 32).from_address(owner[0].allocate(owner[1], 128))
        return torch.frombuffer(memory, dtype=torch.float32).view(config).fill_(2)

    backend, out = borrow(owner), Operand(on_device(1, 32))
    backend.queue.checks_pointers = True
    op = ops.Norm(
        residual=on_device(1, 32), update=None, weight=on_device(32), out=out, width=32, epsilon=12
    )
    backend.record(lambda run: run(op))()
    backend.wait()
    assert out.values.flatten().tolist() == pytest.approx([1] * 32)
    on_host = replace(op, weight=torch.ones(32))
    with pytest.raises(RunError, match="argument 2 is not memory of this device"):
        backend.record(lambda run: run(on_host))


def test_a_second_runtime_is_refused():
    line = "7f00-7f10 r-xp 00000000 08:01 42    {}\n".format
    one = 2 * line("/env/lib/libsycl.so.9") + line("/env/lib/libsycl-jit.so")
    refuse_two_runtimes(one)
    with pytest.raises(ModelError, match=r"/env/lib/libsycl.so.9 and /opt/intel/lib/libsycl.so.8"):
        refuse_two_runtimes(one + line("/opt/intel/lib/libsycl.so.8.0.0"))


@pytest.mark.full
@pytest.mark.filterwarnings("error::xrun.errors.XrunWarning")
def test_a_real_model_in_int4_answers_sensibly_in_the_gpus_shape(monkeypatch):
    monkeypatch.setattr("xrun.plan.planner.tuned_config", lambda *_: XE)
    llm = xrun.load(DEFAULT_MODEL, quantization="int4", max_model_len=256, max_num_seqs=1)
    assert llm.engine.runner.backend.config == XE
    assert "Rayleigh" in llm.generate("Why is the sky blue?", max_tokens=14, temperature=0).text
