"""A checkpoint on the Hugging Face hub, pinned to one commit and kept in the hub's own cache."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from xrun.checkpoint.folder import path_hint
from xrun.checkpoint.layout import CONFIG, SMALL_FILES, VOCABULARIES
from xrun.checkpoint.shard import BadFileError, Header, make_header, read_header
from xrun.errors import ModelError, first_line
from xrun.progress import Advance, Progress


class HubRepository:
    """Opening one downloads its small files. A cached one makes no request at all."""

    def __init__(self, name: str, revision: str | None, *, refresh: bool = False) -> None:
        self.name = name
        self.revision = revision
        with self._explained():
            self.folder = (None if refresh else self._cached()) or self._download_small_files()
            self.commit = self.folder.name
            listing = self._listing(self.commit)
        # Older hub clients cached files with no listing, so what they left may be only a part.
        self.is_listed = listing is not None
        self.sizes = listing or {}
        present = [path.name for path in self.folder.glob("*")]
        self.files = frozenset(file for file in listing or present if "/" not in file)

    def has(self, file: str) -> bool:
        return file in self.sizes or (self.folder / file).is_file()

    def header(self, file: str) -> Header:
        if (self.folder / file).is_file():
            return read_header(self.folder / file)
        with self._explained():
            try:
                remote = hub.parse_safetensors_file_metadata(self.name, file, revision=self.commit)
                tensors = sorted(remote.tensors.items(), key=lambda item: item[1].data_offsets)
                return make_header((name, each.dtype, each.shape) for name, each in tensors)
            # The client lets the others through from JSON that is no header.
            except (errors.SafetensorsParsingError, AttributeError, TypeError) as error:
                raise BadFileError(
                    "is damaged on the hub: it has no valid safetensors header",
                    "Try another --revision, or another release of this model.",
                ) from error

    def fetch(self, files: Collection[str], progress: Progress) -> None:
        missing = [file for file in files if not (self.folder / file).is_file()]
        if not missing:
            return
        total = sum(self.sizes.get(file, 0) for file in missing)
        free = shutil.disk_usage(self.folder).free
        if total > free:
            raise ModelError(
                f"{self.name} needs {total / 1e9:.1f} GB of disk, and {self.folder.parents[2]} "
                f"has {free / 1e9:.1f} GB free. Make room, or set HF_HOME to a larger disk."
            )
        # One file at a time keeps Ctrl-C prompt; the hub's client splits large files by itself.
        with progress("Downloading", total, "B") as advance, self._explained():
            for file in missing:
                hub.hf_hub_download(
                    self.name, file, revision=self.commit, tqdm_class=_hidden_bar(advance)
                )

    def repair(self, file: str) -> str:
        return f"Run `hf download {self.name} {file} --revision {self.commit} --force-download`."

    def _cached(self) -> Path | None:
        try:
            folder = self._snapshot(self.revision, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return None
        if self._listing(folder.name) is not None:
            return folder
        has_vocabulary = any((folder / file).is_file() for file in VOCABULARIES)
        return folder if has_vocabulary and (folder / CONFIG).is_file() else None

    def _download_small_files(self) -> Path:
        # Stay on a commit that is partly cached: a newer one could mean fetching every weight.
        config = hub.try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
        revision = Path(config).parent.name if isinstance(config, str) else self.revision
        return self._snapshot(revision, local_files_only=False)

    def _snapshot(self, revision: str | None, *, local_files_only: bool) -> Path:
        return Path(
            hub.snapshot_download(
                self.name,
                revision=revision,
                allow_patterns=list(SMALL_FILES),
                local_files_only=local_files_only,
                tqdm_class=_hidden_bar(lambda amount: None),
            )
        )

    def _listing(self, commit: str) -> dict[str, int] | None:
        try:
            tree = hub.get_cached_repo_tree(self.name, revision=commit)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path: file.size for file in tree}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, httpx2.HTTPError, RuntimeError) as error:  # hf_xet raises the last.
            # The client reports a failed request as a miss in its cache, caused by that failure.
            missed = isinstance(error, errors.LocalEntryNotFoundError)
            raise ModelError(self._explain((missed and error.__cause__) or error)) from error

    def _explain(self, error: BaseException) -> str:
        name = self.name
        hint = path_hint(Path(name))
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login`."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self.revision!r}. Give a branch, a tag or a commit."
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
