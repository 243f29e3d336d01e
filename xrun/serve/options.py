"""The options of `xrun serve`, apart from the engine's and the generation defaults."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xrun.errors import ErrorText, UsageError
from xrun.fields import checked, setting


def _from_json_list(value: object) -> object:
    """Accept --allowed-origins as one JSON list, as vLLM does."""
    match value:
        case [str(text)] if text.startswith("["):
            with suppress(ValueError, RecursionError):
                return json.loads(text)
    return value


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = setting(
        "127.0.0.1",
        "The address to listen on. 0.0.0.0 is every interface.",
        heading="Server",
        metavar="ADDRESS",
    )
    port: int = setting(8000, "The port to listen on. 0 takes a free one.", ge=0, le=65535)
    api_key: str | None = setting(
        None, "A key that every route but /health asks for.", metavar="KEY", envvar="XRUN_API_KEY"
    )
    served_model_name: Sequence[str] | None = setting(
        None,
        "The name that requests must use. Repeatable. Default: any but another model's.",
        metavar="NAME",
    )
    allowed_origins: Sequence[str] | None = setting(
        None,
        "A web origin that may call, or *. Repeatable.",
        before=_from_json_list,
        metavar="ORIGIN",
    )
    allowed_hosts: Sequence[str] | None = setting(
        None, "A Host to accept on loopback, as a proxy's. Repeatable.", metavar="NAME"
    )
    allowed_local_media_path: Path | None = setting(
        None, "A folder whose images requests may name by file: URL.", metavar="DIR"
    )
    language_model_only: bool = setting(
        False, "Leave a vision tower on disk, and refuse images.", flags="--language-model-only"
    )
    max_open_requests: int = setting(
        1024, "Answers that may run or wait. More are refused with 429.", ge=1, le=2**20
    )
    shutdown_timeout: float = setting(
        30, "Seconds that open answers get to end after TERM.", ge=0, le=10**7
    )
    models_max: int = setting(
        4, "With no MODEL: the most models loaded at once. 0 sets no limit.", ge=0, le=1024
    )
    sleep_idle_seconds: float = setting(
        900, "With no MODEL: unload a model that is idle this long. -1 never does.", ge=-1, le=10**9
    )
    disable_log_requests: bool = setting(
        False, "Print no line for each request.", flags="--disable-log-requests"
    )

    def __post_init__(self) -> None:
        vars(self).update(checked(ServerOptions, vars(self)))
        if self.api_key is not None and not self.api_key.strip():
            raise UsageError(
                ErrorText("{--api-key} is empty, so it would guard nothing. Set a key.")
            )
        if not self.host.strip():
            raise UsageError(ErrorText("{--host} is empty. Give an address, such as 127.0.0.1."))
        folder = self.allowed_local_media_path
        if folder and not folder.is_dir():
            template = "{--allowed-local-media-path} {folder} is not a folder."
            raise UsageError(ErrorText(template, folder=folder))
