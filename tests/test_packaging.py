"""The wheel holds one top-level package, with everything that it needs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
LINKED = ("kernels", "models", "quant")

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def tracked():
    names = run("git", "ls-files", "-z", cwd=ROOT).split("\0")
    return [name for name in names if name and os.path.lexists(ROOT / name)]


@pytest.fixture(scope="module")
def site(tracked, tmp_path_factory):
    """The unpacked wheel, built from the tracked files as an install from a git URL builds it."""
    work = tmp_path_factory.mktemp("wheel")
    for name in tracked:
        (work / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, work / "source" / name, follow_symlinks=False)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "source", cwd=work)
    (wheel,) = work.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(work / "site")
    return work / "site"


@pytest.fixture
def distribution(site):
    return PathDistribution(next(site.glob("*.dist-info")))


def test_only_xrun_is_installed(site, distribution):
    assert {path.name for path in site.iterdir()} == {
        "xrun",
        f"xrun-{distribution.version}.dist-info",
    }


def test_every_source_is_installed(site, tracked):
    expected = {name for name in tracked if name.startswith("xrun/") and (ROOT / name).is_file()}
    expected |= {f"xrun/{name}" for name in tracked if name.split("/")[0] in LINKED}
    found = {str(path.relative_to(site)) for path in (site / "xrun").rglob("*") if path.is_file()}
    assert found == expected
    assert list(site.glob("xrun/kernels/runtime/*.cpp"))
    assert list(site.glob("xrun/kernels/sycl/*.cpp"))


def test_the_console_script_runs_from_the_wheel(site, distribution):
    script = distribution.entry_points["xrun"]
    program = f"import {script.module} as m; print(m.__file__); m.{script.attr}()"
    output = run(sys.executable, "-c", program, "--help", cwd=site)
    assert output.startswith(str(site))
    assert "chat" in output


def test_the_intel_runtimes_have_no_version_bound(distribution):
    """A bound that disagrees with torch+xpu's pins makes pip replace the user's torch."""
    bounds = {each.name: each.specifier for each in map(Requirement, distribution.requires)}
    assert not bounds["intel-sycl-rt"]
    assert not bounds["intel-opencl-rt"]


def test_the_kernels_folder_does_not_shadow_the_package_that_transformers_uses():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_a_new_environment_upgrades_pip_before_it_installs_torch(tmp_path):
    """Debian 12's pip discards typing_extensions from torch's index."""
    steps = run("make", "-n", "run", "TORCH=xpu", f"VENV={tmp_path}/venv", cwd=ROOT)
    assert steps.index("--upgrade pip") < steps.index("/whl/xpu torch==")
