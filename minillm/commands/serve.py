"""`minillm serve`: a server for the clients of OpenAI, Anthropic, Ollama and llama-server."""

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import note
from minillm.errors import InputError, MinillmError
from minillm.text.files import read_text

if TYPE_CHECKING:
    import socket

_KEY_VARIABLE = "MINILLM_API_KEY"
_MODELS_HELP = "The models to serve. Default: all that are downloaded."
_PROMPTS_HELP = "Keep long prompts on disk, apart for each API key, so that a restart need not compute them again."
_BODY_HELP = "The largest request, in bytes. Default: 32 MiB, of which 2 MiB may be other than images."
_MEMORY_HELP = "GiB for models and their sequences; the least recently used make room. Default: 80% of what is free."


@shared.with_groups
def serve(
    model_name: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help=_MODELS_HELP, autocompletion=shared.complete_model)
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 for any that is free.")] = 8080,
    api_key: Annotated[
        list[str] | None, typer.Option(envvar=_KEY_VARIABLE, help="Require this key. May be repeated, to take any.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Serve web pages from this origin, or from any with *. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="On loopback, also answer to this name, such as a proxy's. May be repeated."),
    ] = None,
    alias: Annotated[str | None, typer.Option(help="The model's name in responses. Default: the file's.")] = None,
    parallel: Annotated[int, typer.Option("-np", "--parallel", min=1, help="Answers that share each step.")] = 4,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait; more get status 429.")] = 64,
    max_body: Annotated[int | None, typer.Option(min=1, help=_BODY_HELP)] = None,
    max_memory: Annotated[float | None, typer.Option(min=0, help=_MEMORY_HELP)] = None,
    prompt_cache: Annotated[bool, typer.Option("--prompt-cache", help=_PROMPTS_HELP)] = False,
    template_file: shared.TemplateFile = None,
    reasoning: shared.Reasoning = "auto",
    speculate: shared.Speculate = True,
    loading: shared.Loading = shared.LOADING,
) -> None:
    """Serve models to OpenAI, Anthropic, Ollama and llama-server clients.

    \b
    minillm serve HuggingFaceTB/SmolLM2-135M-Instruct
    minillm serve chat.gguf embed.gguf --port 9000 --api-key secret --parallel 8
    minillm serve --port 11434
    """
    import ipaddress

    from minillm.backends.cpu.quotas import memory_room
    from minillm.hub.modelfile import read_model
    from minillm.hub.sources import resolve
    from minillm.runtime.model_file import ModelFile
    from minillm.runtime.runtime import Runtime
    from minillm.runtime.worker import Worker
    from minillm.server import PROTOCOLS
    from minillm.server.catalogue import Catalogue, capped_context
    from minillm.server.footprint import Footprint, footprint
    from minillm.server.guards import Policy
    from minillm.server.service import Service

    try:
        from minillm.server.app import App, run_server
    except ModuleNotFoundError as error:
        raise MinillmError(
            f"the server needs {error.name}; run: pip install starlette uvicorn prometheus-client"
        ) from None
    sources, keys, thinking = model_name or [], api_key or [], shared.REASONING[reasoning]
    if keys and keys == os.environ.get(_KEY_VARIABLE, "").split():  # it is one key, though Click cuts it at spaces
        keys = [os.environ[_KEY_VARIABLE]]
    if "" in keys:
        raise InputError("the API key is empty, which would let everyone in")
    if len(sources) != 1 and (alias or template_file or loading.lora or loading.draft or loading.mmproj):
        raise typer.BadParameter(
            "--alias, --chat-template-file, --lora, --mmproj and --model-draft need exactly one model"
        )
    names = [alias or (Path(source).name if os.path.exists(source) else source) for source in sources]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two models would be called {twice[0]}; rename one's file")
    given, worker = loading.options(read_text(template_file) if template_file else None), Worker(parallel)

    def context_of(path: Path) -> int | None:
        if given.context and len(sources) != 1:
            return capped_context(read_model(path)[0], given.context)
        return given.context

    def load(name: str, path: Path) -> Service:
        options = given._replace(context=context_of(path), prompt_cache=prompt_cache)
        return Service(Runtime(path, options, worker, scope="serve"), name, thinking, {"speculate": speculate})

    def measure(path: Path) -> Footprint:
        gguf, modelfile = read_model(path)
        length = modelfile.context if given.context is None else context_of(path)
        file = ModelFile(gguf, length, given.chat_template, given.cache_type)
        return footprint(file, given, parallel, speculate, catalogue.projector(path))

    with _listen(host, port) as listener:  # before a download or a load, which may be long
        memory = 0.8 * memory_room() if max_memory is None else max_memory * 2**30
        paths = dict(zip(names, map(resolve, sources), strict=True))
        mmproj = Path(given.mmproj).expanduser() if given.mmproj else None
        with closing(Catalogue(paths, load, measure, memory, mmproj)) as catalogue:
            if len(names) == 1:
                catalogue.release(only := catalogue.acquire(names[0]))
                if thinking is not None:
                    only.service.runtime.template.require(reasoning=thinking)
            else:
                for path in paths.values():  # one that cannot run is refused now, and not at every request
                    measure(path)
            address, port = listener.getsockname()[:2]
            is_local = ipaddress.ip_address(address).is_loopback
            if not keys and not is_local:
                note("warning: anyone who can reach this machine can use the models; consider --api-key")
            origins = [origin.rstrip("/") for origin in allow_origin or []]
            hosts = [name.lower() for name in (host, *(allow_host or ()))] if is_local else ["*"]
            served = ", ".join(names) or f"the downloaded models ({len(catalogue.offers())} now)"
            note(f"Serving {served} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
            _log_to_stderr()
            policy = Policy(keys, origins, hosts, parallel, max_queue, max_body)
            run_server(App(catalogue, PROTOCOLS, policy, worker), origins, listener)


def _listen(host: str, port: int) -> "socket.socket":
    import socket

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
    return listener


def _log_to_stderr() -> None:
    import logging

    from minillm.server.log import LOG

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with suppress(OSError):  # a closed log must not end the serving
                note(self.format(record))

    LOG.addHandler(Handler())
    LOG.setLevel(logging.INFO)
