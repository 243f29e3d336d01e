"""No test builds the image. These hold its file to the Makefile, the packaging and the docs."""

import json
import re
import tomllib
from pathlib import Path

from xrun.io.cache import cache_folder
from xrun.kernels.runtime.toolchain import XPU_INDEX

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def arguments(instruction):
    return re.findall(rf"^{instruction} (.*)", DOCKERFILE, re.MULTILINE)


def test_pip_is_upgraded_and_the_makefiles_xpu_torch_goes_in_before_xrun():
    makefile = (ROOT / "Makefile").read_text()
    (torch,) = set(re.findall(r"\$\(TORCH_INDEX\) (torch==\S+)", makefile))
    assert f"--index-url {XPU_INDEX}" in makefile
    (source,) = (each.split()[-1] for each in arguments("COPY"))
    installs = re.findall(r"pip install --no-cache-dir ([^&\n]*)", DOCKERFILE)
    expected = ["--upgrade pip", f"--index-url {XPU_INDEX} {torch}", source]
    assert [each.strip() for each in installs] == expected
    assert f"| torch | {torch.removeprefix('torch==')}," in (ROOT / "docs/container.md").read_text()


def test_the_context_is_what_the_wheel_is_built_from():
    rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    linked = [path.resolve().name for path in (ROOT / "xrun").iterdir() if path.is_symlink()]
    needed = {"pyproject.toml", PROJECT["readme"], *PROJECT["license-files"], "xrun", *linked}
    assert (rules[0], rules[-1]) == ("*", "**/__pycache__")
    assert set(rules[1:-1]) == {f"!{name}" for name in needed}
    assert [each.split()[0] for each in arguments("COPY")] == ["."]


def test_the_compiler_and_the_drivers_are_installed():
    packages = re.search(r"apt-get install ([^&]*)", DOCKERFILE)[1].split()
    assert {"g++", "libze1", "libze-intel-gpu1", "intel-opencl-icd"} <= set(packages)


def test_xrun_starts_as_a_user_who_owns_its_folders(monkeypatch):
    assert json.loads(*arguments("ENTRYPOINT")) == list(PROJECT["scripts"])
    (user,) = arguments("USER")
    assert user != "0"
    assert f"--uid {user} --groups render xrun" in DOCKERFILE
    variables = dict(each.split("=") for line in arguments("ENV") for each in line.split())
    monkeypatch.setenv("XRUN_CACHE", variables["XRUN_CACHE"])
    folders = [variables["HF_HOME"], str(cache_folder())]
    assert json.loads(*arguments("VOLUME")) == folders
    assert f"--owner xrun --group xrun {' '.join(folders)}" in DOCKERFILE
