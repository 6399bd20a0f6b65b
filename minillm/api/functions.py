"""A Python function as a tool: how a model is told of it, and how the model's calls of it are run."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, get_args, get_origin

import docstring_parser
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from minillm.api.typed import UNUSABLE, admit_typed_dicts, first_sentence, problems, schema_of
from minillm.errors import InputError


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, inner = function, function.func if isinstance(function, partial) else function
        self.name = getattr(inner, "__name__", type(inner).__name__)
        if not re.fullmatch(r"[\w.-]+", self.name):
            raise InputError(f"a tool needs a name, so it cannot be {self.name:.100}; define it with def")
        self.is_async = inspect.iscoroutinefunction(inner)
        docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
        described = {each.arg_name: each.description for each in docstring.params}
        try:
            self._signature = inspect.signature(function, eval_str=True)
            # What the caller has bound, such as a user's id, is not the model's to change.
            bound = function.keywords if isinstance(function, partial) else {}
            parameters = [
                each
                for each in self._signature.parameters.values()
                if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in bound
            ]
            # Under names of their own, parameters such as `json` and `_id` would clash with pydantic's.
            self._parameters = {f"parameter{at}": each for at, each in enumerate(parameters)}
            fields = {key: _field(each, described.get(each.name)) for key, each in self._parameters.items()}
            self._arguments = TypeAdapter(create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields))
            schema = schema_of(self._arguments)
        except (*UNUSABLE, ValueError) as error:
            raise InputError(f"{self.name} cannot be a tool: {first_sentence(error)}") from None
        schema = {"type": "object"} | {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
        description = (docstring.description or "").strip()
        self.tool = {"type": "function", "function": {"name": self.name, "description": description}}
        self.tool["function"]["parameters"] = schema  # type: ignore[index]

    def result(self, arguments: Mapping[str, Any]) -> str:
        """What the model is told. It may mend its call after an error."""
        try:
            checked = self._arguments.validate_json(json.dumps(arguments))
        except ValidationError as error:
            return f"Error: the arguments are not valid: {problems(error)}"
        # pydantic copies defaults, so the function's own are left to Python.
        given = (key for key, each in self._parameters.items() if each.name in arguments or _has_field_default(each))
        bound = self._signature.bind_partial()
        bound.arguments.update((self._parameters[key].name, getattr(checked, key)) for key in given)
        bound.apply_defaults()
        try:
            value = self._function(*bound.args, **bound.kwargs)
            value = asyncio.run(value) if inspect.iscoroutine(value) else value
            text = value if isinstance(value, str) else to_json(value, fallback=_plain).decode()
        except Exception as error:
            text = f"Error: {type(error).__name__}: {error}"
        return text.encode(errors="replace").decode()  # a file's name may hold surrogates


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers are data. Anything else that JSON cannot hold is shown as it prints."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _has_field_default(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, FieldInfo)


def _field(parameter: inspect.Parameter, description: str | None) -> Any:
    hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    admit_typed_dicts(hint)
    hint, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
    description = next((note for note in notes if isinstance(note, str)), description)
    described = [Field(description=description)] if description else []
    hint = Annotated[(hint, *described, *notes, Field(alias=parameter.name))]
    return hint, ... if parameter.default is parameter.empty else parameter.default
