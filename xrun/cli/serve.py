"""`xrun serve`: the model behind HTTP."""

import signal
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from xrun.cli.defaults import Origins, read_saved
from xrun.cli.loading import open_to_generate
from xrun.cli.terminal import Terminal
from xrun.errors import ModelError, RunError, UsageError
from xrun.fields import declared
from xrun.options import EngineOptions
from xrun.sampling import Sampling
from xrun.serve.options import ServerOptions
from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM

# What makes sense as the default of every request.
_DEFAULTS = (
    *declared(Sampling),
    *("system", "max_tokens", "stop", "think", "reasoning_effort", "thinking_budget"),
    *("chat_template_kwargs", "generation_config", "override_generation_config"),
    *("tool_call_parser", "fetch_images"),
)


def serve(
    server: ServerOptions,
    options: EngineOptions,
    defaults: Annotated[Settings, *_DEFAULTS],
    terminal: Terminal,
    origins: Origins,
    name: Annotated[str | None, Argument(metavar="MODEL", help="The same as --model.")] = None,
    # Recipes have these two. Calls and reasoning are always read, in the model's own form.
    enable_auto_tool_choice: Annotated[bool, Option(hidden=True)] = False,
    reasoning_parser: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP.

    xrun serve HuggingFaceTB/SmolLM2-1.7B-Instruct -q int8 --port 8000
    """
    from xrun.serve.app import make_app
    from xrun.serve.connections import raise_file_limit
    from xrun.serve.guards import is_loopback
    from xrun.serve.server import Server, listen
    from xrun.serve.service import Service

    def report(error: Exception) -> None:  # Its message might quote a prompt.
        terminal.report(RunError(f"A request met an unexpected {type(error).__name__}."), error)

    raise_file_limit(server.max_open_requests)
    with listen(server.host, server.port) as listener:
        address, port, *_ = listener.getsockname()
        if not ((local := is_loopback(address)) or server.api_key):
            terminal.warn(
                f"Anyone who can reach {address} port {port} can use the model. Set --api-key."
            )
        llm = _open(options, defaults, server, terminal)
        llm.load_weights()
        service = Service(llm, defaults, server, _presets(name, origins, options, defaults, server))
        log = (lambda line: None) if server.disable_log_requests else terminal.note
        running = Server(service, make_app(service, local, log, report), listener)
        host = f"[{address}]" if ":" in address else address
        terminal.reply(f"Serving {service.names[0]} at http://{host}:{port}/v1")
        running.run()
    llm.unload_weights()
    if signal.SIGINT in running.signals:
        raise KeyboardInterrupt


def _presets(named: str | None, origins: Origins, *groups: object) -> dict[str, bool]:
    """For each preset, whether it is served: the server took its options, or runs with the same."""
    values = {key: value for group in groups for key, value in vars(group).items()}
    return {
        name: name == named
        or any(each.origin in origins.values() for each in preset.values())
        or all(values.get(key) == each.value for key, each in preset.items())
        for name, preset in read_saved().presets.items()
    }


def _open(
    options: EngineOptions, defaults: Settings, server: ServerOptions, terminal: Terminal
) -> "LLM":
    """With the vision tower, since loading it for a first image would stop every answer."""
    if server.language_model_only and options.vision:
        raise UsageError("--language-model-only leaves out what --vision loads. Drop one.")
    try:
        return open_to_generate(options, defaults, terminal, not server.language_model_only)
    except ModelError:
        if server.language_model_only or options.vision:
            raise
    llm = open_to_generate(options, defaults, terminal)
    terminal.warn("The vision tower cannot be loaded beside this, so images will be refused.")
    return llm
