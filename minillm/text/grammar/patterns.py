"""A schema's regular expressions and formats, as far as a grammar can follow them."""

import re

_PART = re.compile(r"\\k<\w+>|\\.|\[\^?(?:\\.|\[:\w+:\]|[^\]\\])*\]?|\(\?P=\w+\)|\(\?<?[=!]|\(\?>|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<.*|\(\?P=.*")
_RESPELLED = {"[^]": r"[\s\S]", r"\b": "", r"\B": "", "(?>": "(?:"}
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BRACED_CODE = re.compile(r"\\[xu]\{(\w{1,6})\}")
_ANYTHING = "(?s:.*)"

# The formats that llguidance knows, though only within JSON. Each pattern allows the usual spellings, and no wrong one.
_DATE = "[12][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += "|((19|20)(0[48]|[2468][048]|[13579][26])|2000)-02-29"
_CLOCK, _HOST = "([01][0-9]|2[0-3]):[0-5][0-9]", r"[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_OCTET, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", "[0-9a-fA-F]{1,4}"
_HOURS = "T(nH(nM(nS)?)?|nM(nS)?|nS)"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P((nY(nM(nD)?)?|nM(nD)?|nD)({_HOURS})?|{_HOURS}|nW)".replace("n", "[0-9]{1,6}"),
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "X(:X){7}|(X(:X){0,2})?::(X(:X){0,3})?|X(:X){3}::(X(:X){0,2})?".replace("X", _HEX),
    "uri": r"[a-z][a-z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@?/-]|%[0-9a-fA-F]{2})+(#[a-zA-Z0-9._~=/-]*)?",
}


def enforceable(pattern: str) -> list[str]:
    """Patterns with no lookaround or back-reference, which every text that matches this one matches too.

    The first is the pattern without those. The others are the lookaheads at its start, as in a rule for passwords.
    """
    kept, groups, ahead = list[str](), list[int](), list[str]()
    for part in _PART.findall(pattern):
        if _BACK_REFERENCE.fullmatch(part):
            part = _ANYTHING
        elif part.startswith("("):
            groups.append(len(kept))
        elif part == ")" and groups and kept[start := groups.pop()] in _LOOKAROUNDS:
            if start == 1 and kept[:2] == ["^", "(?="]:
                ahead.append("|".join("^" + "".join(each) for each in _branches(kept[2:])))
            del kept[start:]
            continue
        kept.append(_RESPELLED.get(part, part))
    return ["".join(kept), *(ahead if len(_branches(kept)) == 1 else ())]


def _branches(parts: list[str]) -> list[list[str]]:
    branches, depth = [list[str]()], 0
    for part in parts:
        depth += (part.startswith("(") and not part.endswith(")")) - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def as_lexeme(pattern: str) -> str:
    """Lark's regular expression for the whole of a text in which a pattern is found."""

    def whole(parts: list[str]) -> str:
        inside = "".join(part for part in parts if part not in ("^", "$"))
        return _ANYTHING * (parts[:1] != ["^"]) + inside + _ANYTHING * (parts[-1:] != ["$"])

    written = "|".join(map(whole, _branches(_PART.findall(pattern))))
    return "/(?:" + re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], written) + ")/"


def for_python(pattern: str) -> str:
    """With what Rust and JavaScript spell differently."""
    parts = _PART.findall(_BRACED_CODE.sub(lambda code: f"\\U{code[1]:0>8}", pattern))
    return "".join(r"[\s\S]" if part == "[^]" else part.replace(r"\k<", r"\g<") for part in parts)
