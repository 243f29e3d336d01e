"""The models in the hub's cache. Nothing here makes a request."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    HFCacheInfo,
    constants,
    errors,
    scan_cache_dir,
)

from xrun.checkpoint.gguf.names import is_gguf, quants
from xrun.errors import RunError


@dataclass(frozen=True)
class Download:
    name: str  # as --model takes it
    place: str  # the same, as a path
    size: int
    used: float
    repository: CachedRepoInfo
    files: frozenset[CachedFileInfo]  # over all revisions

    @property
    def has_weights(self) -> bool:
        """`xrun plan` leaves only the small files."""
        return any(x.file_name.endswith((".safetensors", ".gguf", ".bin")) for x in self.files)


class Downloads:
    def __init__(self) -> None:
        self._cache: HFCacheInfo | None
        try:
            self._cache = scan_cache_dir(constants.HF_HUB_CACHE)
        except errors.CacheNotFound:
            self._cache = None
        found = (x for x in (self._cache.repos if self._cache else ()) if x.repo_type == "model")
        self.models = sorted((x for each in found for x in _models(each)), key=lambda x: x.name)

    def named(self, name: str) -> list[Download]:
        """A repository's name stands for all its GGUF models."""
        spellings = ((x, (x.name.lower(), x.repository.repo_id.lower())) for x in self.models)
        return [each for each, names in spellings if name.lower() in names]

    def remove(self, models: list[Download]) -> None:
        """A repository goes whole with its last model."""
        assert self._cache
        kept = {each.repository for each in self.models if each not in models}
        files = (file for each in models if each.repository in kept for file in each.files)
        self._cache.delete_files(*files).execute()
        gone = frozenset(each.repository for each in models) - kept
        # Two repositories may have a commit in common.
        commits = (revision.commit_hash for each in gone for revision in each.revisions)
        replace(self._cache, repos=gone).delete_revisions(*commits).execute()
        for each in gone:  # The client only logs what it cannot delete.
            if each.repo_path.exists():
                raise RunError(f"Cannot remove {each.repo_path}. Check the folder's permissions.")


def _models(repository: CachedRepoInfo) -> Iterator[Download]:
    # What main names comes last, and so wins.
    revisions = sorted(repository.revisions, key=lambda x: ("main" in x.refs, x.last_modified))
    paths = {
        file: (revision.snapshot_path, str(file.file_path.relative_to(revision.snapshot_path)))
        for revision in revisions
        for file in revision.files
    }

    def model(suffix: str, files: list[CachedFileInfo]) -> Download:
        size = sum({file.blob_path: file.size_on_disk for file in files}.values())
        name, place = f"{repository.repo_id}{suffix}", f"{paths[files[-1]][0]}{suffix}"
        used = max(file.blob_last_accessed for file in files)
        return Download(name, place, size, used, repository, frozenset(files))

    ggufs = quants({name for _, name in paths.values()})
    for quant, parts in ggufs.items():
        yield model(f":{quant}", [file for file, (_, name) in paths.items() if name in parts])
    others = [file for file, (_, name) in paths.items() if not (ggufs and is_gguf(name))]
    if others and ((plain := model("", others)).has_weights or not ggufs):
        yield plain
