"""What a JSON Schema allows for a value, as options that hold no reference, `allOf`, `anyOf` or `oneOf`.

Every notation is written from these. An object can be closed only in this form, since any of the schemas that apply to
it may name keys of its own. What no grammar can enforce is left out, and `validation.py` checks it afterwards.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, permutations, product
from math import prod
from typing import Any
from urllib.parse import unquote, urljoin

from minillm.errors import InputError
from minillm.text.grammar.patterns import FORMATS, enforceable

Schema = dict[str, Any]
AllOf = tuple[Any, ...]  # the schemas that one value must satisfy. An option has one wherever a schema has a schema.
_Parts = tuple[Schema, ...]  # the same, each reduced to the keywords that refer to no other schema for that value

TYPES = ("string", "number", "boolean", "null", "array", "object")
_LOWER = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_UPPER = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
_NESTED = {"properties", "patternProperties", "additionalProperties", "prefixItems", "items"}
UNENFORCED = {"not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired"}
UNENFORCED |= {"dependentSchemas", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}
KEYWORDS = _LOWER | _UPPER | _NESTED | UNENFORCED | {"type", "required", "pattern", "format", "multipleOf"}
_UUIDS = {f"uuid{n}": f"^HHHHHHHH-HHHH-{n}HHH-[89ab]HHH-H{{12}}$".replace("H", "[0-9a-f]") for n in range(1, 9)}
_MOST_STEPS = 500_000  # each `anyOf` under an `allOf` multiplies the options
_MOST_ARRANGED = 4  # values of a set, for which every arrangement is written out
_CONFLICT_DEPTH = 4  # of the required keys in which a contradiction is looked for


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}.get(type(value), "null")


class SchemaOptions:
    def __init__(self, root: Schema) -> None:
        self.root, self._steps = root, 0
        self._named: dict[str, Schema] = {"": root}  # by `$id` and `$anchor`
        self._bases: dict[int, str] = {}  # the URI that each schema's `$ref` is relative to
        # By the schemas' identities. Each entry holds its schemas, so that those are not reused.
        self._expanded: dict[int, tuple[Schema, list[_Parts] | None]] = {}
        self._merges: dict[tuple[int, ...], tuple[_Parts, list[Schema]]] = {}
        self._index(root, "")

    def of(self, schemas: AllOf) -> list[Schema]:
        """Each has one `type` or none. `allOf` holds any second pattern and the like.

        The same schemas give the same objects, which is how a caller can tell that a schema holds itself.
        """
        return [each for parts in self._all_of(schemas) for each in filter(self._possible, self._merged(parts))]

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            is_idle = "$ref" in value and "draft-0" in str(self.root.get("$schema"))  # as it was up to draft 7
            if isinstance(name := value.get("$id", value.get("id")), str) and not is_idle:
                self._named.setdefault(uri := _absolute(base, name).removesuffix("#"), value)
                base = uri.partition("#")[0]
            if isinstance(anchor := value.get("$anchor"), str):
                self._named[f"{base}#{anchor}"] = value
            self._bases[id(value)] = base
        for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._index(each, base)

    def _referred(self, schema: Schema) -> Any:
        uri = _absolute(self._bases[id(schema)], schema["$ref"])
        base, _, pointer = uri.partition("#")
        steps = (step.replace("~1", "/").replace("~0", "~") for step in unquote(pointer).split("/")[1:])
        try:
            start = self._named[uri if pointer[:1] not in ("", "/") else base]
            return reduce(lambda at, step: at[int(step) if isinstance(at, list) else step], steps, start)
        except (LookupError, TypeError, ValueError):
            raise InputError(f"the JSON schema's $ref {schema['$ref'][:200]!r} names nothing in it") from None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise InputError("the JSON schema has too many combinations of alternatives; simplify it")

    def _all_of(self, schemas: Iterable[Any]) -> list[_Parts]:
        return self._combined([self._alternatives(each) for each in schemas])

    def _any_of(self, schemas: Iterable[Any]) -> list[_Parts]:
        self._spend(sum(map(len, found := [self._alternatives(each) for each in schemas])))
        return [*chain(*found)]

    def _combined(self, factors: list[list[_Parts]]) -> list[_Parts]:
        self._spend(prod(map(len, factors)) * (1 + sum(max(map(len, each), default=0) for each in factors)))
        return [tuple({id(part): part for part in chain(*chosen)}.values()) for chosen in product(*factors)]

    def _alternatives(self, schema: Any) -> list[_Parts]:
        if isinstance(schema, bool):
            return [()] * schema
        if not isinstance(schema, dict):
            raise TypeError(f"{repr(schema)[:80]} stands where a schema should")
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = schema, None
            self._expanded[id(schema)] = schema, self._combined([*self._factors(schema)])
        if (found := self._expanded[id(schema)][1]) is None:
            raise InputError("the JSON schema refers to itself without end")
        return found

    def _factors(self, schema: Schema) -> Iterator[list[_Parts]]:
        """In the order of the keywords, which is then that of an object's keys."""
        keywords: Schema = schema | {"properties": {}}  # which stands for all of its own
        for key, value in keywords.items():
            if key in ("allOf", "anyOf", "oneOf", "enum", "required") and not isinstance(value, list):
                raise TypeError(f"{key} is not a list")
            if key == "properties" and (own := self._own_keywords(schema)):
                yield [(own,)]
            elif key == "pattern":
                yield [tuple({"pattern": each} for each in enforceable(value))]
            elif key == "format" and value == "ipvanyaddress":
                yield [({"format": "ipv4"},), ({"format": "ipv6"},)]
            elif key == "not" and value in ({}, True):  # Zod's `never`, and in Zod 3 half of an `optional`
                yield []
            elif key == "uniqueItems" and value is True:
                yield self._arrangements(schema)
            elif key == "$ref":
                yield self._alternatives(self._referred(schema))
            elif key in ("allOf", "anyOf"):
                yield self._all_of(value) if key == "allOf" else self._any_of(value)
            elif key == "oneOf":
                tag = schema.get("discriminator")  # it tells them apart, and must be written even if it has a default
                yield self._any_of(
                    {"allOf": [each, {"required": [tag["propertyName"]]}]} if tag else each for each in value
                )
            elif key in ("enum", "const"):
                values = value if key == "enum" else [value]
                scalars = {(type_of(each), each): None for each in values if not isinstance(each, list | dict)}
                nested = [_exactly(each) for each in values if isinstance(each, list | dict)]
                listed: _Parts = ({"enum": scalars, "type": {kind for kind, _ in scalars}},)
                yield [listed] * bool(scalars) + self._any_of(nested)

    def _arrangements(self, schema: Schema) -> list[_Parts]:
        """A grammar cannot remember which items it has had, but a set of a few listed values has few forms."""
        items = schema.get("items")
        items = self._referred(items) if isinstance(items, dict) and "$ref" in items else items
        values = items.get("enum") if isinstance(items, dict) and "prefixItems" not in schema else None
        if not values or schema.get("type") != "array":
            return [()]
        if len(values) > _MOST_ARRANGED:
            return [({"maxItems": len(values)},)]
        sizes = range(schema.get("minItems", 0), min(schema.get("maxItems", len(values)), len(values)) + 1)
        return self._any_of(_exactly([*each]) for size in sizes for each in permutations(values, size))

    def _own_keywords(self, schema: Schema) -> Schema:
        """With what Pydantic, Zod, OpenAPI and early drafts write said again in keywords that can be enforced."""
        own = {key: value for key, value in schema.items() if key in KEYWORDS - UNENFORCED - {"pattern"}}
        if not isinstance(own.get("properties", {}), dict):
            raise TypeError("properties is not an object")
        if "type" in own:
            own["type"] = _types(own["type"])
        if "format" in own and own["format"] not in FORMATS and (form := own.pop("format")) in _UUIDS:
            own["pattern"] = _UUIDS[form]
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if own.get(flag) is False:
                del own[flag]
            elif own.get(flag) is True:
                own[flag] = own[bound]
        if isinstance(own.get("items"), list):
            own |= {"prefixItems": own["items"], "items": schema.get("additionalItems", True)}
        if "propertyNames" in schema and not (own.get("properties") or own.get("patternProperties")):
            own |= _keyed(self.of((schema["propertyNames"],)), own.get("additionalProperties", True))
        if "patternProperties" in own:
            own["patternProperties"] = {enforceable(key)[0]: each for key, each in own["patternProperties"].items()}
        return own

    def _merged(self, parts: _Parts) -> list[Schema]:
        if (key := tuple(map(id, parts))) not in self._merges:
            sizes = (len(part.get(name, ())) for part in parts for name in ("properties", "required", "prefixItems"))
            self._spend(len(parts) * (1 + sum(sizes)) + sum(len(part.get("enum", ())) for part in parts))
            self._merges[key] = parts, [*_intersection(parts)]
        return self._merges[key][1]

    def _possible(self, option: Schema, depth: int = _CONFLICT_DEPTH) -> bool:
        """False only where no value can fit."""
        return not depth or all(
            any(
                self._possible(each, depth - 1)
                for parts in self._all_of(option["properties"][name])
                for each in self._merged(parts)
            )
            for name in option.get("required", ())
            if option.get("type") == "object"
        )


def _keyed(names: list[Schema], values: Any) -> Schema:
    """The keywords for an object whose keys are one of `names`."""
    if all(option.keys() == {"type", "enum"} for option in names):
        listed = {str(name): values for option in names for name in option["enum"]}
        return {"properties": listed, "additionalProperties": False}
    match names:
        case [{"pattern": pattern}]:
            pass
        case [{"format": form}]:
            pattern = f"^({FORMATS[form]})$"
        case [option] if option.keys() & {"minLength", "maxLength"}:
            pattern = rf"^[\s\S]{{{option.get('minLength', 0)},{option.get('maxLength', '')}}}$"
        case _:
            return {}
    return {"patternProperties": {pattern: values}, "additionalProperties": False}


def _types(names: str | list[str]) -> set[str]:
    kinds = {names} if isinstance(names, str) else set(names)
    if unknown := kinds - {*TYPES, "integer"}:
        raise ValueError(f"{repr(unknown.pop())[:80]} is not a type")
    return kinds | {"integer"} if "number" in kinds else kinds


def _absolute(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _exactly(value: list[Any] | Schema) -> Schema:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    properties = {name: {"const": each} for name, each in value.items()}
    return {"type": "object", "properties": properties, "required": [*value], "additionalProperties": False}


def _intersection(parts: _Parts) -> Iterator[Schema]:
    """An option for each type that all the parts allow."""
    shared: Schema = {}
    for key, value in (item for part in parts for item in part.items()):
        if key in _NESTED or key == "required" or shared.setdefault(key, value) == value:
            continue
        if key == "type":
            shared[key] = shared[key] & value
        elif key == "enum":
            shared[key] = {each: None for each in shared[key] if each in value}
        elif key in _LOWER | _UPPER:
            shared[key] = (max if key in _LOWER else min)(shared[key], value)
        else:
            shared.setdefault("allOf", []).append({key: value})
    kinds = shared.pop("type", {"object"} if any("properties" in part for part in parts) else {None})
    for kind in (each for each in (*TYPES, *["integer"] * ("number" not in kinds), None) if each in kinds):
        option = shared | ({"type": kind} if kind else {})
        if "enum" in shared:
            fitting = {kind, "integer"} & kinds if kind == "number" else {kind}
            option["enum"] = [value for its_kind, value in shared["enum"] if its_kind in fitting]
        if kind in ("object", None):
            option |= _members(parts, option)
            _leave_out_counts(option)
        if kind in ("array", None):
            option |= _items(parts)
        if "allOf" in option:  # last, since llguidance reads the keywords on its two sides apart
            option["allOf"] = option.pop("allOf")
        if option.get("enum") != []:
            yield option


def _members(parts: _Parts, option: Schema) -> Schema:
    """An object that lists its keys gets no others unless it asks for them, or a model would invent them for ever."""
    required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
    names = dict.fromkeys(name for part in parts for name in part.get("properties", {})) | required
    # Which keys a pattern matches is left to llguidance, where that work has a time limit.
    patterned = [part for part in parts if part.get("patternProperties")]
    others = [True if part.get("patternProperties") else part.get("additionalProperties", True) for part in parts]
    members: Schema = {"required": [*required], "properties": {}}
    for name in names:
        schemas = (part.get("properties", {}).get(name, other) for part, other in zip(parts, others, strict=True))
        members["properties"][name] = tuple(each for each in schemas if each is not True)
    members["additionalProperties"] = unlisted = tuple(each for each in others if each is not True)
    given = {key for part in parts for key in part}
    if "properties" in given and "additionalProperties" not in given and option.get("minProperties", 0) <= len(names):
        members["additionalProperties"] = (False,)
    for part in patterned:
        own = {"properties": dict.fromkeys(part.get("properties", ()), ())}
        own |= {"patternProperties": {pattern: (each,) for pattern, each in part["patternProperties"].items()}}
        extra = own | {"additionalProperties": (part.get("additionalProperties", True),)}
        members.setdefault("allOf", [*option.get("allOf", ())]).append(extra)
        patterns = dict.fromkeys(part["patternProperties"], unlisted)
        members["patternProperties"] = members.get("patternProperties", {}) | patterns
    return members if "type" in option or given & (_NESTED | {"required"}) else {}


def _leave_out_counts(option: Schema) -> None:
    """llguidance counts keys only where those that are listed are required, or where it is to have at least one."""
    names, required = option.get("properties", ()), option.get("required", ())
    if len(names) > len(required):
        option.pop("maxProperties", None)
        if option.get("minProperties") != 1 or required or option["additionalProperties"] != (False,):
            option.pop("minProperties", None)


def _items(parts: _Parts) -> Schema:
    arrays = [(part.get("prefixItems", []), part.get("items", True)) for part in parts if part.keys() & _NESTED]
    places = range(max((len(first) for first, _ in arrays), default=0))
    prefix = [tuple(first[at] if at < len(first) else rest for first, rest in arrays) for at in places]
    items = {"items": tuple(rest for _, rest in arrays)} if arrays else {}
    return {"prefixItems": prefix, **items} if prefix else items
