"""Imports run one way. The source is read rather than run, so imports inside functions count."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "xrun"
LINKED = {"kernels", "models", "quant"}
# A part may import from its own layer and from those below. The rest of xrun's top level (errors,
# options and so on) are leaves: anyone may import them, and they import only each other.
LAYERS = [
    {"cli", "__main__"},
    {"__init__", "api", "batch", "bench", "doctor", "quantize", "evaluate", "images", "text"},
    {"engine"},
    {"plan"},
    {"models"},
    {"quant"},
    {"kernels"},
]
LEAF_FOLDERS = {"checkpoint"}
PARTS = {
    path.stem: [path] if path.is_file() else sorted(path.rglob("*.py"))
    for path in sorted(PACKAGE.iterdir())
    if path.suffix == ".py" or any(path.glob("*.py"))
}


def depth(part):
    return next((index for index, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(part, name):
    top, target, *_ = *name.split("."), None
    if top != "xrun":
        # The three folders exist under their own names only in the checkout.
        return top not in LINKED | {"tests", "benchmarks"}
    if target == "__version__":
        return True
    return depth(target if target in PARTS else "__init__") >= depth(part)


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_down(part):
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PARTS[part]
        for name in imported_names(
            path.read_bytes(), ".".join(path.parent.relative_to(PACKAGE.parent).parts)
        )
        if not is_allowed(part, name)
    ]
    assert not wrong


def test_every_folder_has_a_place():
    folders = {part for part in PARTS if (PACKAGE / part).is_dir()}
    assert folders <= LEAF_FOLDERS.union(*LAYERS)


@pytest.mark.parametrize(
    "source",
    [
        "import xrun",
        "import xrun.cli.main",
        "from xrun import load",
        "from .. import cli",
        "def late():\n    from xrun.cli import main",
        "from kernels import ops",
    ],
)
def test_a_wrong_import_is_noticed(source):
    (name,) = imported_names(source, "xrun.engine")
    assert not is_allowed("engine", name)
