"""A checkpoint on the Hugging Face hub, pinned to one commit and kept in the hub's own cache."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm.auto import tqdm

from xrun.checkpoint.base import Checkpoint
from xrun.checkpoint.gguf.checkpoint import GgufCheckpoint
from xrun.checkpoint.gguf.header import Fetch
from xrun.checkpoint.gguf.names import choose_file, has_only_gguf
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


class _OnHub(Checkpoint):
    """A folder of the hub's cache, where the weights may not be yet."""

    _commit: str
    _sizes: dict[str, int]

    def fetch_weights(self, progress: Progress = silent) -> None:
        if missing := self._absent(self._headers):
            self._download(missing, progress)
        super().fetch_weights(progress)

    def _absent(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).is_file()]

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
                    _repository(self.name),
                    file,
                    revision=self._commit,
                    tqdm_class=_hidden_bar(advance),
                )

    def _repair(self, file: str) -> str:
        if not (self.folder / file).is_file():
            return "Try another --revision, or another release of this model."
        name = _repository(self.name)
        return f"Run `hf download {name} {file} --revision {self._commit} --force-download`."


class HubCheckpoint(_OnHub, SafetensorsCheckpoint):
    def __init__(self, name: str, folder: Path, progress: Progress) -> None:
        self._commit, self._sizes = folder.name, _listing(name, folder)
        super().__init__(name, folder, progress)

    def _list_files(self) -> frozenset[str]:
        return frozenset(file for file in self._sizes if "/" not in file) or super()._list_files()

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
                    "is damaged on the hub: it has no valid safetensors header"
                ) from error


class HubGgufCheckpoint(_OnHub, GgufCheckpoint):
    def __init__(self, name: str, folder: Path, file: str, progress: Progress) -> None:
        self._commit, self._sizes = folder.name, _listing(_repository(name), folder)
        folder.mkdir(parents=True, exist_ok=True)  # The client has not, if it downloaded nothing.
        super().__init__(name, folder, file, progress)

    @contextmanager
    def _bytes_of(self, file: str) -> Iterator[tuple[Fetch, int]]:
        if (self.folder / file).is_file():
            with super()._bytes_of(file) as source:
                yield source
            return
        url = hub.hf_hub_url(_repository(self.name), file, revision=self._commit)
        with _explained(self.name, self._commit):
            yield partial(_fetch_range, url), self._sizes[file]


def open_hub(name: str, revision: str | None, progress: Progress) -> Checkpoint:
    """Download the small files. A repository that is cached makes no request at all."""
    with _explained(name, revision):
        if name != _repository(name):
            return _open_quant(name, revision, progress)
        # A cache that has tokenizer.json does without the other forms of its vocabulary.
        has_json = isinstance(hub.try_to_load_from_cache(name, TOKENIZER, revision=revision), str)
        files = [file for file in SMALL_FILES if not (has_json and file in (TEKKEN, TIKTOKEN))]
        snapshot = partial(_snapshot, name, files)
        with suppress(errors.LocalEntryNotFoundError):
            folder = snapshot(revision, cached=True)
            if _listing(name, folder):
                return _open_snapshot(name, folder, progress)
            # Older hub clients cached files with no listing, so what they left may be only a part.
            if any((folder / file).is_file() for file in VOCABULARIES):
                with suppress(ModelError):
                    return HubCheckpoint(name, folder, progress)
        # Stay on a commit that is partly cached: a newer one could mean fetching every weight.
        config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
        commit = Path(config).parent.name if isinstance(config, str) else revision
        return _open_snapshot(name, snapshot(commit), progress)


def _open_quant(name: str, revision: str | None, progress: Progress) -> Checkpoint:
    """The cached commit serves if it has that model, since a newer one could mean a download."""
    repository, _, quant = name.partition(":")
    with suppress(errors.LocalEntryNotFoundError):
        folder = _snapshot(repository, (), revision, cached=True)
        if not _listing(repository, folder):  # An older client's cache has only some of the files.
            with suppress(ModelError):
                file = choose_file(repository, _files(repository, folder), quant, exact=True)
                return HubGgufCheckpoint(name, folder, file, progress)
            folder = _snapshot(repository, (), folder.name)
        files = _files(repository, folder)
        try:
            file = choose_file(repository, files, quant)
        except ModelError:
            with suppress(OSError, httpx2.HTTPError):
                files = hub.list_repo_files(repository, revision=revision)
            choose_file(repository, files, quant)  # A misspelling must not move the cache on.
        else:
            return HubGgufCheckpoint(name, folder, file, progress)
    folder = _snapshot(repository, (), revision)
    file = choose_file(repository, _files(repository, folder), quant)
    return HubGgufCheckpoint(name, folder, file, progress)


def _open_snapshot(name: str, folder: Path, progress: Progress) -> Checkpoint:
    if has_only_gguf(files := _files(name, folder)):
        return HubGgufCheckpoint(name, folder, choose_file(name, files, None), progress)
    return HubCheckpoint(name, folder, progress)


def _snapshot(name: str, files: Sequence[str], revision: str | None, cached: bool = False) -> Path:
    return Path(
        hub.snapshot_download(
            name,
            revision=revision,
            # The client warns if nothing matches, and every repository has this file.
            allow_patterns=list(files) if cached else [*files, ".gitattributes"],
            local_files_only=cached,
            tqdm_class=_hidden_bar(lambda amount: None),
        )
    )


def _fetch_range(url: str, start: int, length: int) -> bytes:
    headers = build_hf_headers() | {"range": f"bytes={start}-{start + length - 1}"}
    timeout, data = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
    with hub.get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        hub.hf_raise_for_status(response)
        # A mirror may ignore the range, and send the whole file.
        skipped = 0 if response.status_code == httpx2.codes.PARTIAL_CONTENT else start
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= skipped + length:
                break
    return bytes(data[skipped : skipped + length])


def _repository(name: str) -> str:
    return name.partition(":")[0]


def _files(name: str, folder: Path) -> list[str]:
    """The repository's, or else those that an older client left in the cache."""
    found = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return list(_listing(name, folder) or found)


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
            f"{name} is gated. Accept its terms at https://huggingface.co/{_repository(name)}, "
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
