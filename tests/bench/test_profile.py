import json
import math
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from tests.support.drive import plan_for
from tests.support.tiny_configs import COMMON
from xrun.cli.main import main

LOAD = ["--dataset", "random", "--num-prompts", "2", "--input-len", "9", "--output-len", "4"]


def matmuls_of(folder, layers):
    """The shape of each matrix that a step reads. Modules with the same input are one matrix."""
    tensors = load_file(folder / "model.safetensors")
    stacks = [["embed_tokens"]]  # It is also the head.
    for layer in range(layers):
        attention, mlp = f"layers.{layer}.self_attn", f"layers.{layer}.mlp"
        stacks += [[f"{attention}.{x}_proj" for x in "qkv"], [f"{attention}.o_proj"]]
        stacks += [[f"{mlp}.gate_proj", f"{mlp}.up_proj"], [f"{mlp}.down_proj"]]
    for stack in stacks:
        rows, columns = torch.cat([tensors.pop(f"model.{name}.weight") for name in stack]).shape
        yield math.ceil(rows / 32) * 32, columns  # in whole panels
    assert all(name.endswith("norm.weight") for name in tensors)


def test_the_profile_covers_every_launch_and_weight(tiny, capsys):
    folder, layers = tiny("llama", dtype=torch.bfloat16), COMMON["num_hidden_layers"]
    launches = Counter(["embed", "angles", "norm", "sample"])
    launches.update(["norm", "rotary", "attention", "merge", "norm"] * layers)
    weights = Counter()
    for rows, columns in matmuls_of(folder, layers):
        launches[name := f"matmul bfloat16 {rows}×{columns}"] += 1
        weights[name] += 2 * rows * columns

    assert main(["bench", "-m", str(folder), *LOAD, "--profile", "--json"]) == 0
    decode = json.loads(capsys.readouterr().out)["profile"]["decode"]
    assert {each["kernel"]: each["launches"] for each in decode} == launches
    read = {x["kernel"]: x["gb_per_s"] * x["ms"] * 1e6 for x in decode if x["kernel"] in weights}
    assert read == pytest.approx(weights)
    plan = plan_for(folder)
    assert (plan.launches_per_step, plan.bytes_per_token) == (launches.total(), weights.total())
    assert main(["bench", "-m", str(folder), *LOAD, "--profile"]) == 0
    assert "matmul bfloat16 768×192" in capsys.readouterr().out


def test_the_torch_backend_has_no_profile(tiny, capsys):
    assert main(["bench", "-m", str(tiny("llama")), *LOAD, "--profile", "--backend", "torch"]) == 2
    assert "--backend torch" in capsys.readouterr().err
