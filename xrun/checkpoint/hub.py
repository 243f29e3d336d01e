"""A checkpoint on the Hugging Face hub, pinned to one commit and kept in the hub's own cache."""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from xrun.checkpoint.base import Checkpoint
from xrun.checkpoint.layout import (
    CONFIG,
    SMALL_FILES,
    TEKKEN,
    TIKTOKEN,
    TOKENIZER,
    VOCABULARIES,
    path_hint,
)
from xrun.checkpoint.reader import SafetensorsCheckpoint
from xrun.checkpoint.shard import BadFileError, Header, make_header
from xrun.errors import ModelError, first_line
from xrun.progress import Advance, Progress, silent


class HubCheckpoint(SafetensorsCheckpoint):
    """A folder of the hub's cache, where the small files are and the weights may not be yet."""

    def __init__(self, name: str, folder: Path, progress: Progress) -> None:
        self._commit, self._sizes = folder.name, _listing(name, folder)
        super().__init__(name, folder, progress)

    def fetch_weights(self, progress: Progress = silent) -> None:
        if missing := self._absent(self._headers):
            self._download(missing, progress)
        super().fetch_weights(progress)

    def _absent(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).is_file()]

    def _list_files(self) -> frozenset[str]:
        return frozenset(file for file in self._sizes if "/" not in file) or super()._list_files()

    def _has(self, file: str) -> bool:
        return file in self._sizes or super()._has(file)

    def _read_headers(self, files: list[str], progress: Progress) -> dict[str, Header]:
        if not self._absent(files):
            return super()._read_headers(files, progress)
        headers, pool = {}, ThreadPoolExecutor(8)
        with progress("Reading headers", len(files), "file") as advance:
            try:
                for file, header in zip(files, pool.map(self._read_header, files), strict=True):
                    headers[file] = header
                    advance(1)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        return headers

    def _read_header(self, file: str) -> Header:
        if (self.folder / file).is_file():
            return super()._read_header(file)
        with self._blaming(file), _explained(self.name, self._commit):
            try:
                remote = hub.parse_safetensors_file_metadata(self.name, file, revision=self._commit)
                tensors = sorted(remote.tensors.items(), key=lambda item: item[1].data_offsets)
                return make_header((name, each.dtype, each.shape) for name, each in tensors)
            # The client lets the others through from JSON that is no header.
            except (errors.SafetensorsParsingError, AttributeError, TypeError) as error:
                raise BadFileError(
                    "is damaged on the hub: it has no valid safetensors header",
                    "Try another --revision, or another release of this model.",
                ) from error

    def _download(self, files: list[str], progress: Progress) -> None:
        total = sum(self._sizes.get(file, 0) for file in files)
        free = shutil.disk_usage(self.folder).free
        if total > free:
            raise ModelError(
                f"{self.name} needs {total / 1e9:.1f} GB of disk, and {self.folder.parents[2]} "
                f"has {free / 1e9:.1f} GB free. Make room, or set HF_HOME to a larger disk."
            )
        # One file at a time keeps Ctrl-C prompt; the hub's client splits large files by itself.
        with progress("Downloading", total, "B") as advance, _explained(self.name, self._commit):
            for file in files:
                hub.hf_hub_download(
                    self.name, file, revision=self._commit, tqdm_class=_hidden_bar(advance)
                )

    def _repair(self, file: str) -> str:
        return f"Run `hf download {self.name} {file} --revision {self._commit} --force-download`."


def open_hub(name: str, revision: str | None, progress: Progress) -> Checkpoint:
    """Download the small files. A repository that is cached makes no request at all."""
    snapshot = partial(hub.snapshot_download, name, tqdm_class=_hidden_bar(lambda amount: None))
    with _explained(name, revision):
        # A cache that has tokenizer.json does without the other forms of its vocabulary.
        has_json = isinstance(hub.try_to_load_from_cache(name, TOKENIZER, revision=revision), str)
        files = [file for file in SMALL_FILES if not (has_json and file in (TEKKEN, TIKTOKEN))]
        snapshot = partial(snapshot, allow_patterns=files)
        with suppress(errors.LocalEntryNotFoundError):
            folder = Path(snapshot(revision=revision, local_files_only=True))
            if _listing(name, folder):
                return HubCheckpoint(name, folder, progress)
            # Older hub clients cached files with no listing, so what they left may be only a part.
            if any((folder / file).is_file() for file in VOCABULARIES):
                with suppress(ModelError):
                    return HubCheckpoint(name, folder, progress)
        # Stay on a commit that is partly cached: a newer one could mean fetching every weight.
        config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
        commit = Path(config).parent.name if isinstance(config, str) else revision
        return HubCheckpoint(name, Path(snapshot(revision=commit)), progress)


def _listing(name: str, folder: Path) -> dict[str, int]:
    """The size of each of the repository's files, if the cache knows them."""
    try:
        return {x.path: x.size for x in hub.get_cached_repo_tree(name, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except (OSError, httpx2.HTTPError, RuntimeError) as error:  # hf_xet raises the last.
        # The client reports a failed request as a miss in its cache, caused by that failure.
        missed = isinstance(error, errors.LocalEntryNotFoundError)
        raise ModelError(_explain((missed and error.__cause__) or error, name, revision)) from error


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    hint = path_hint(Path(name))
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Give a branch, a tag or a commit."
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"Model {name} was not found, as a folder or on the hub. Check the spelling; "
            f"for a private model, run `hf auth login`.{hint}"
        )
    if status is not None:
        return f"The hub answered HTTP {status} for {name}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{name} is neither a folder nor fully cached, and HF_HUB_OFFLINE is set. "
            f"Unset it to download the model.{hint}"
        )
    if isinstance(error, httpx2.HTTPError | errors.LocalEntryNotFoundError):
        return (
            f"{name} is neither a folder nor fully cached, and the hub cannot be reached. "
            f"Check the network and any proxy, then try again.{hint}"
        )
    cause = first_line(error).rstrip(".")
    return f"Downloading {name} failed: {cause}. Try again, or set HF_HOME to another folder."


def _hidden_bar(advance: Advance) -> "type[tqdm[Any]]":
    """A bar class for the hub's client that draws nothing and passes on the bytes written."""

    class HiddenBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        # Without these two the client makes a second bar for network bytes, which counts double.
        def update_transfer(self, amount: int) -> None:
            pass

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            pass

    return HiddenBar
