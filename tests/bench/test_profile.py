import json

import pytest
import torch

from tests.drive import plan_for
from xrun.cli.main import main

LOAD = ["--dataset", "random", "--num-prompts", "2", "--input-len", "9", "--output-len", "4"]


def test_the_profile_covers_every_launch_and_weight(tiny, capsys):
    folder = tiny("llama", dtype=torch.bfloat16)
    assert main(["bench", "-m", str(folder), *LOAD, "--profile", "--json"]) == 0
    decode, plan = json.loads(capsys.readouterr().out)["profile"]["decode"], plan_for(folder)
    assert sum(each["launches"] for each in decode) == plan.launches_per_step
    read = sum(x["gb_per_s"] * x["ms"] * 1e6 for x in decode if x["kernel"].startswith("matmul"))
    assert read == pytest.approx(plan.bytes_per_token)
    assert main(["bench", "-m", str(folder), *LOAD, "--profile"]) == 0
    assert "matmul bfloat16 768×192" in capsys.readouterr().out


def test_the_torch_backend_has_no_profile(tiny, capsys):
    assert main(["bench", "-m", str(tiny("llama")), *LOAD, "--profile", "--backend", "torch"]) == 2
    assert "--backend torch" in capsys.readouterr().err
