"""What the quoted and unquoted pieces of a word mean, in each shell that people copy from."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

# What only a shell could fill in stays in its word as a name, between two code points that no text uses.
HOLE = re.compile("\ufdd0(.*?)\ufdd1")

_PARENTHESES = r"\((?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+\)"
_VARIABLE = rf"\$(?:(?:env:)?[A-Za-z_]\w*+|\{{[^{{}}]*+\}}|{_PARENTHESES}|[\d@*(])"
_BACKTICKS = r"`[^`\n]++`"
_CMD_VARIABLE = r"%(?![0-9A-Fa-f]{2}%)[A-Za-z_]\w++%"  # %C3%A9 is a letter in a URL
_CONTROLS = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_BYTE = r"\\(?:x([0-9A-Fa-f]{1,2})|([0-3]?[0-7]{1,2}))"
_C_ESCAPE = re.compile(rf"(?P<bytes>(?:{_BYTE})++)|\\(?P<point>u[0-9A-Fa-f]{{1,4}}|U000[0-9A-Fa-f]{{5}})|\\(?P<one>.)")


class Piece(NamedTuple):
    """One way to write part of a word."""

    pattern: re.Pattern[str]  # its first group is what `meaning` is given
    meaning: Callable[[str], str]


Shell = tuple[Piece, ...]  # the first that matches is meant


def hole(written: str) -> str:
    """Only its name is kept, since a default or a command's arguments may be a key."""
    if written.startswith("`"):
        name = "`…`"
    elif command := re.match(r"\$\(\s*([a-z]+\b)?", written):
        name = f"$({command[1]} …)" if command[1] else "$(…)"
    elif braced := re.match(r"\$\{\W*((?:env:)?\w*)", written):
        name = f"${braced[1]}"
    else:
        name = written
    return f"\ufdd0{name}\ufdd1"


def _expanded(escape: str, variable: str, text: str) -> str:
    """`escape` has one group: the character that is meant."""

    def meant(found: re.Match[str]) -> str:
        return hole(found[0]) if found["variable"] else found[1].replace("\n", "")

    return re.sub(f"{escape}|(?P<variable>{variable})", meant, text)


here_document = partial(_expanded, r"\\([$`\\\n])", f"{_VARIABLE}|{_BACKTICKS}")
_in_sh_quotes = partial(_expanded, r'\\([$`\\\n"])', f"{_VARIABLE}|{_BACKTICKS}")
_in_cmd_quotes = partial(_expanded, r'(?:\\|"(?="))([\\"])', _CMD_VARIABLE)
_in_powershell_quotes = partial(_expanded, r'(?:`|[\\"](?="))([^a-z])', _VARIABLE)


def _without_carets(text: str) -> str:
    """A browser escapes once for curl's own reading of its arguments, and then for cmd."""
    for_curl = re.sub(r"\^(\n)\n?|\^(.)", r"\1\2", text)
    return re.sub(r'\\([\\"])', r"\1", for_curl)


def _c_string(text: str) -> str:
    meant = _C_ESCAPE.sub(_c_escape, text)
    return meant.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # browsers write an emoji as two halves


def _c_escape(found: re.Match[str]) -> str:
    if found["point"]:
        return chr(int(found["point"][1:], 16))
    if one := found["one"]:
        return one if one in "\\'\"?" else _CONTROLS.get(one, found[0])
    content = bytes(_byte_values(found["bytes"]))
    with suppress(UnicodeDecodeError):
        return content.decode()
    return content.decode("latin-1")  # Firefox writes é as \xe9


def _byte_values(escapes: str) -> Iterator[int]:
    for hexadecimal, octal in re.findall(_BYTE, escapes):
        yield int(hexadecimal, 16) if hexadecimal else int(octal, 8)


def _piece(pattern: str, meaning: Callable[[str], str] = str) -> Piece:
    return Piece(re.compile(pattern, re.S), meaning)


_ENDS_WORD = r"(?=\s|\Z)"
_EVERYWHERE = (
    _piece(r'(?:\^"|"(?=\^\{))((?:\^?\\\^?[\\"]|\^[^"]|[^^"\\]++|\\)*+)\^?"', _without_carets),
    # A blog or a word processor has curled these. JSON ends with its brace, whatever apostrophes it has.
    _piece(rf"[‘’](\s*\{{.*?\}}\s*)[‘’′']{_ENDS_WORD}"),
    _piece(rf"[‘’](.*?)[‘’′']{_ENDS_WORD}"),
    _piece(rf'[“”](\s*\{{.*?\}}\s*)[“”″"]{_ENDS_WORD}', _in_sh_quotes),
    _piece(rf'[“”](.*?)[“”″"]{_ENDS_WORD}', _in_sh_quotes),
    _piece(r"(<[\w-]+>|(?<=\S)&(?=\w+=))"),  # a placeholder and a query, which their writer never ran unquoted
    _piece(f"({_CMD_VARIABLE})", hole),
)
_PLAIN = _piece(r"""([^\s'"‘’“”\\^`$%<>|&;()]++|\$(?!')|%|\^(?!"))""")
_SINGLE = _piece(r"'([^']*+)'")

SH: Shell = (
    *_EVERYWHERE,
    _SINGLE,
    _piece(r"\$'((?:[^'\\]++|\\.)*+)'", _c_string),
    _piece(rf'"((?:[^"\\$]++|\\.|\${_PARENTHESES}|\$)*+)"', _in_sh_quotes),
    _piece(f"({_VARIABLE}|{_BACKTICKS})", hole),
    _piece(r"\\(.)"),
    _PLAIN,
)
CMD: Shell = (
    *_EVERYWHERE,
    _SINGLE,
    _piece(r'"((?:[^"\\]++|\\.|"")*+)"', _in_cmd_quotes),
    _piece(r'\^([^"])'),
    _piece(r'\\(")'),
    _piece(r"(\\)"),
    _PLAIN,
)
POWERSHELL: Shell = (
    *_EVERYWHERE,
    _piece(r"'((?:[^']++|'')*+)'", lambda text: text.replace("''", "'")),
    _piece(r'"((?:[^"\\`]++|`.|\\"?|"")*+)"', _in_powershell_quotes),
    _piece(f"({_VARIABLE})", hole),
    _piece(r"(\\)"),
    _PLAIN,
)


def shell_of(first_line: str) -> Shell:
    """By its prompt, by how it is continued, or by how its JSON is quoted."""
    if re.search(r'^PS\b|\s`\s*$|\{\s*\\?`"', first_line):
        return POWERSHELL
    if re.search(r'^[A-Z]:\\|\^\s*$|\s"\{\s*""|\s\^"', first_line):
        return CMD
    return SH
