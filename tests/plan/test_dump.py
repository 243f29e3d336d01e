"""`xrun plan --dump-kernels`, and the steps that it traces."""

import json

import pytest

from benchmarks.xe.models import MODELS
from xrun.checkpoint import open_checkpoint
from xrun.cli.main import main
from xrun.kernels.op import HostCall
from xrun.options import EngineOptions
from xrun.plan import make_plan
from xrun.plan.dump import Sketch

SPIRV_MAGIC = b"\x03\x02\x23\x07"


def test_the_index_lists_each_steps_work_in_order(tiny, tmp_path, capsys):
    options = ["-m", str(tiny("llama")), "--card", "b70", "--max-num-seqs", "3", "--json"]
    folder = tmp_path / "a" / "b"
    assert main(["plan", *options, "--dump-kernels", str(folder)]) == 0
    assert json.loads(capsys.readouterr().out)["max_num_seqs"] == 3
    index = json.loads((folder / "kernels.json").read_text())
    layer = ["norm", "matmul", "rotary", "attention", "merge", "matmul", "norm", "matmul", "matmul"]
    expected = ["embed", "angles", *layer, *layer, "norm", "matmul", *["sample"] * 4]
    assert [each["op"] for each in index["decode"]] == expected
    qkv = index["decode"][3]
    sizes = {"weight": "float32", "experts": False, "rows": 3, "groups": 10, "bytes": 320 * 192 * 4}
    assert qkv == {"file": qkv["file"], "op": "matmul", **sizes}
    assert index["decode"][2]["weight"] is None
    assert {"torch matmul", "torch attention"} <= {
        x["op"] for x in index["prefill"] if not x["file"]
    }
    files = {each["file"] for step in index.values() for each in step} - {None}
    assert files == {path.name for path in folder.glob("*.spv")}
    assert {(folder / file).read_bytes()[:4] for file in files} == {SPIRV_MAGIC}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--card", "b70"], "needs a folder"),
        ([], "with --card"),
        (["--backend", "torch"], "SYCL kernels"),
    ],
)
def test_a_dump_that_cannot_be_made_is_refused(tiny, tmp_path, capsys, extra, message):
    (file := tmp_path / "file").write_text("kept")
    assert main(["plan", "-m", str(tiny("llama")), "--dump-kernels", str(file), *extra]) == 2
    assert message in capsys.readouterr().err
    assert file.read_text() == "kept"


@pytest.mark.parametrize("drafts", range(5))
def test_no_step_of_the_27b_has_a_host_call(tmp_path, drafts):
    checkpoint = open_checkpoint(str(MODELS["27B"].write(tmp_path, num_hidden_layers=4)))
    options = EngineOptions(max_num_seqs=64, mtp=drafts, max_model_len=512)
    sketch = Sketch(make_plan(options, checkpoint, "b70"), checkpoint)
    for slots in range(1, 65):
        step = sketch.decode(slots, drafts + 1)
        assert [item.name for _, item in step if isinstance(item, HostCall)] == []
    assert not any(isinstance(item, HostCall) for _, item in sketch.prefill(512))
