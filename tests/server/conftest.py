"""Other makers' clients, for a module's `server`."""

import anthropic
import ollama
import pytest


@pytest.fixture(scope="module")
def claude(server):
    connection = anthropic.DefaultHttpxClient(transport=None)  # its own sets keep-alive options that Wine lacks
    key = server.client.api_key
    with anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=connection) as client:
        yield client


@pytest.fixture(scope="module")
def llama(server):
    return ollama.Client(server.url, headers={"x-api-key": server.client.api_key})
