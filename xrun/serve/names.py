"""Which names a request may give as its model.

Agents send the names of models that were never here, and are answered. The name of another model
that this user has is refused, since its asker would take this model's answer for that one's.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from xrun.checkpoint import Checkpoint
from xrun.checkpoint.gguf.names import choose_file, parts_of
from xrun.errors import ModelError

_WEIGHTS = (".safetensors", ".gguf", ".bin")  # `xrun plan` downloads only the small files.


def is_another_model(name: str, served: Checkpoint, presets: Mapping[str, bool]) -> bool:
    """`presets` says of each whether it is the served one. This reads folders, so call it aside."""
    if name in presets:
        return not presets[name]
    repository, _, quant = name.partition(":")
    folders = _cached(repository)
    return bool(folders) and all(_holds_another(x / "snapshots", quant, served) for x in folders)


def _holds_another(snapshots: Path, quant: str, served: Checkpoint) -> bool:
    weights = (path for path in snapshots.glob("*/**/*") if path.name.endswith(_WEIGHTS))
    files = {"/".join(path.relative_to(snapshots).parts[1:]) for path in weights}
    is_own = served.folder.resolve().is_relative_to(snapshots)
    if not quant:
        return bool(files) and not is_own
    with suppress(ModelError):  # No such quantization is downloaded.
        file = choose_file("", files, quant)
        return not (is_own and any(map(str(served.path).endswith, parts_of(file))))
    return False


def _cached(repository: str) -> list[Path]:
    """Its folders in the hub's cache. The hub ignores case, and the cache keeps it."""
    wanted = f"models--{repository.replace('/', '--')}".lower()
    with suppress(OSError):
        folders = Path(constants.HF_HUB_CACHE).iterdir()
        return [each.resolve() for each in folders if each.name.lower() == wanted]
    return []
