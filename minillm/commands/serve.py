"""`minillm serve`: an OpenAI-compatible server."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import note
from minillm.errors import InputError, MinillmError
from minillm.text.files import read_text


def serve(
    model_name: shared.ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 for any that is free.")] = 8080,
    api_key: Annotated[
        str | None, typer.Option(envvar="MINILLM_API_KEY", help="Require this key as a bearer token.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Serve web pages from this origin, or from any with *. May be repeated.")
    ] = None,
    alias: Annotated[str | None, typer.Option(help="The model's name in responses. Default: the file's.")] = None,
    parallel: Annotated[int, typer.Option("-np", "--parallel", min=1, help="Answers that share each step.")] = 4,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait; more get status 429.")] = 64,
    max_body: Annotated[int, typer.Option(min=1, help="The largest request, in bytes.")] = 2 * 2**20,
    template_file: shared.TemplateFile = None,
    reasoning: shared.Reasoning = "auto",
    speculate: shared.Speculate = True,
    lora: shared.Lora = None,
    threads: shared.Threads = None,
    context: shared.Context = None,
    cache_type: shared.CacheType = "f16",
    backend: shared.BackendName = "auto",
    device: shared.Device = None,
    list_devices: shared.ListDevices = False,
) -> None:
    """Serve a model to OpenAI clients.

    \b
    minillm serve HuggingFaceTB/SmolLM2-135M-Instruct
    minillm serve model.gguf --port 9000 --api-key secret --parallel 8
    """
    import ipaddress
    import socket

    from minillm.runtime.runtime import Runtime

    try:
        from minillm.server import PROTOCOLS
        from minillm.server.app import Policy, run_server
        from minillm.server.service import Service
    except ModuleNotFoundError as error:
        raise MinillmError(f"the server needs {error.name}; run: pip install pydantic starlette uvicorn") from None
    if api_key == "":
        raise InputError("the API key is empty, which would let everyone in")
    template, adapters = read_text(template_file) if template_file else None, shared.adapters(lora)
    try:  # before the load, which may be long
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
    address, port = listener.getsockname()[:2]

    with (
        listener,
        closing(Runtime(model_name, backend, threads, context, device, template, cache_type, adapters)) as runtime,
    ):
        if reasoning != "auto":
            runtime.template.require(reasoning=shared.REASONING[reasoning])
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note("warning: anyone who can reach this machine can use the model; consider --api-key")
        path = Path(model_name)
        name = alias or (path.name if path.exists() else model_name)
        service = Service(runtime, name, shared.REASONING[reasoning], speculate)
        origins = [origin.rstrip("/") for origin in allow_origin or []]
        note(f"Serving {service.name} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        run_server(service, PROTOCOLS, Policy(api_key, origins, parallel, max_queue, max_body), listener)
