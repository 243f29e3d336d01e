"""Checkpoints and exports that are slow to write, cached on disk across test runs and workers."""

import hashlib
import os
import shutil
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tests.support import tiny, tiny_configs

# Read at import, since some tests point XRUN_CACHE at a folder of their own.
ROOT = Path(os.environ.get("XRUN_CACHE") or Path(__file__).parents[2] / ".test_cache")
MODELS = ROOT.expanduser().resolve() / "test models"


def digest(*paths):
    """A hash of the contents of these files, and of the files in these folders with their names."""
    hashed = hashlib.sha256()
    for path in map(Path, paths):
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                hashed.update(os.fsencode(file.relative_to(path)) + file.read_bytes())
    return hashed.hexdigest()


def locked(name):
    """While one worker writes an entry, the others wait for it and do not repeat the work."""
    MODELS.mkdir(parents=True, exist_ok=True)
    return FileLock(MODELS / f"{name}.lock")


def cached_copy(folder, write, *key):
    """Fill `folder` as `write(folder)` does, which runs only once for each `key`.

    The caller gets a copy, so a test that changes its files cannot spoil the cache.
    """
    name = hashlib.sha256(repr((key, _writers())).encode()).hexdigest()[:16]
    with locked(name):
        if not (MODELS / name).exists():
            with tempfile.TemporaryDirectory(dir=MODELS) as scratch:
                write(Path(scratch, "entry"))
                Path(scratch, "entry").rename(MODELS / name)
    shutil.copytree(MODELS / name, folder, copy_function=shutil.copy, dirs_exist_ok=True)
    return Path(folder)


def cached_tiny(folder, family, **options):
    """As `write_tiny`."""
    return cached_copy(
        folder,
        lambda entry: tiny.write_tiny(entry, family, **options),
        family,
        sorted(options.items()),
    )


@cache
def _writers():
    """The code and the library versions on which every entry depends."""
    versions = [version(each) for each in ("torch", "transformers", "tokenizers")]
    return digest(tiny.__file__, tiny_configs.__file__), versions
