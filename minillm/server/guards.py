"""Who may call the server, and with how much."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit

from pydantic_core import from_json, to_json

from minillm.server.bodies import Body, without_lone_surrogates
from minillm.server.content import images_in
from minillm.server.errors import ApiError

_MOST_BODY, MOST_TEXT = 32 << 20, 2 << 20  # bytes. Text is far slower to read than an image's base64.
_BASE64 = re.compile(rb'[",][\w+/=\\-]{1024,}')


@dataclass(frozen=True)
class Policy:
    api_keys: Sequence[str]
    origins: Sequence[str]
    hosts: Sequence[str]  # names that the Host header may have, beside addresses and localhost; or * for any
    parallel: int
    max_queue: int  # requests that may wait, beyond those that run
    max_body: int | None  # bytes. By default, images have more room than text.

    def check_size(self, size: int) -> None:
        if size > (limit := self.max_body or _MOST_BODY):
            raise ApiError(413, f"the request body is over the limit of {limit} bytes (--max-body)")

    def read(self, kind: type[Body], data: bytes) -> Body:
        """Over `MOST_TEXT` bytes this takes a while, and by default the excess must be images."""
        if self.max_body or len(data) <= MOST_TEXT:
            return kind.model_validate_json(data)
        _check_text(len(_BASE64.sub(b"", data)))  # the least that it can be, before the work of validating it
        body = kind.model_validate_json(data)
        # Encoders escape base64 in different ways, so the whole and its images are measured in one spelling.
        whole = to_json(from_json(without_lone_surrogates(data)))
        _check_text(len(whole) - sum(len(to_json(image)) for image in images_in(body)))
        return body

    def guard(self, headers: Mapping[str, str], needs_key: bool) -> int | None:
        """The owner that the caller's key stands for, if it needs one."""
        # Leaving out CORS headers only hides the answer from a web page. This also keeps it from starting the work.
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            raise ApiError(403, "requests from web pages are refused unless the server has --allow-origin for them")
        # A page whose name was rebound to this machine sends no origin with a GET. It has no key either.
        if not (self.api_keys or self._knows(headers.get("host", "localhost"))):
            raise ApiError(403, "the request names another host; if that is a proxy's, give it with --allow-host")
        if not (self.api_keys and needs_key):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token * (scheme.lower() == "bearer"), headers.get("x-api-key", "")):
            for key in self.api_keys:
                if hmac.compare_digest(offered.encode("latin-1"), key.encode()):
                    return _owner(key)
        raise ApiError(401, "the API key is missing or wrong")

    def _knows(self, host: str) -> bool:
        if "*" in self.hosts:
            return True
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            is_local = name in ("localhost", "host.docker.internal", *self.hosts) or name.endswith(".localhost")
            return is_local or bool(ipaddress.ip_address(name))
        return False


def _check_text(size: int) -> None:
    if size > MOST_TEXT:
        raise ApiError(413, f"the request's text is over the limit of {MOST_TEXT} bytes (--max-body)")


@cache
def _owner(key: str) -> int:
    """The same in every process. It goes into the names of saved prompts, so the hash is slow, as a password's is."""
    return int.from_bytes(hashlib.pbkdf2_hmac("sha256", key.encode(), b"minillm prompts", 100_000), "big")
