"""Finds the curl commands in pasted text, and splits one into words as its shell would.

shlex cannot do this job. It does not say whether a `$KEY` was in single quotes, so a variable would be sent as text.
It also lacks `$'…'`, here-documents and the quoting of cmd and PowerShell, and is very slow on a large body.
So each shell is a short table of the ways in which a piece of a word can be written.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from loadgen.errors import UsageError

# A variable or a $(command) is never expanded. Its name stays in the word, between two code points that no text uses.
UNFILLED = re.compile("\ufdd0(.*?)\ufdd1")

_PARENTHESES = r"\((?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+\)"
_VARIABLE = rf"\$(?:(?:env:)?[A-Za-z_]\w*+|\{{[^{{}}]*+\}}|{_PARENTHESES}|[\d@*(])"
_BACKTICKS = r"`[^`\n]++`"
_CMD_VARIABLE = r"%(?![0-9A-Fa-f]{2}%)[A-Za-z_]\w++%"  # %C3%A9 is a letter in a URL
_CONTROLS = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_BYTE = r"\\(?:x([0-9A-Fa-f]{1,2})|([0-3]?[0-7]{1,2}))"
_C_ESCAPE = re.compile(rf"(?P<bytes>(?:{_BYTE})++)|\\(?P<point>u[0-9A-Fa-f]{{1,4}}|U000[0-9A-Fa-f]{{5}})|\\(?P<one>.)")


class Piece(NamedTuple):
    """A piece is one way to write part of a word, such as text in single quotes."""

    pattern: re.Pattern[str]  # its first group is passed to `meaning`
    meaning: Callable[[str], str]


Shell = tuple[Piece, ...]  # the first piece that matches is used


def unfilled(written: str) -> str:
    """Mark a variable or a command. Only its name is kept, because a default or an argument may be a key."""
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
    """Undo the escapes in the text, and mark its variables. The one group of `escape` is the escaped character."""

    def meant(found: re.Match[str]) -> str:
        return unfilled(found[0]) if found["variable"] else found[1].replace("\n", "")

    return re.sub(f"{escape}|(?P<variable>{variable})", meant, text)


here_document = partial(_expanded, r"\\([$`\\\n])", f"{_VARIABLE}|{_BACKTICKS}")
_in_sh_quotes = partial(_expanded, r'\\([$`\\\n"])', f"{_VARIABLE}|{_BACKTICKS}")
_in_cmd_quotes = partial(_expanded, r'(?:\\|"(?="))([\\"])', _CMD_VARIABLE)
_in_powershell_quotes = partial(_expanded, r'(?:`|[\\"](?="))([^a-z])', _VARIABLE)


def _without_carets(text: str) -> str:
    """Undo both layers of a browser's "Copy as cURL (cmd)": the carets for cmd, then the backslashes for curl."""
    for_curl = re.sub(r"\^(\n)\n?|\^(.)", r"\1\2", text)
    return re.sub(r'\\([\\"])', r"\1", for_curl)


def _c_string(text: str) -> str:
    """Return what bash makes of $'text'."""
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
    # Blogs and word processors make quotes curly. JSON ends at its brace, even if it has apostrophes inside.
    _piece(rf"[‘’](\s*\{{.*?\}}\s*)[‘’′']{_ENDS_WORD}"),
    _piece(rf"[‘’](.*?)[‘’′']{_ENDS_WORD}"),
    _piece(rf'[“”](\s*\{{.*?\}}\s*)[“”″"]{_ENDS_WORD}', _in_sh_quotes),
    _piece(rf'[“”](.*?)[“”″"]{_ENDS_WORD}', _in_sh_quotes),
    _piece(r"(<[\w-]+>|(?<=\S)&(?=\w+=))"),  # <your-host> and a query's &, which docs leave unquoted
    _piece(f"({_CMD_VARIABLE})", unfilled),
)
_PLAIN = _piece(r"""([^\s'"‘’“”\\^`$%<>|&;()]++|\$(?!')|%|\^(?!"))""")
_SINGLE = _piece(r"'([^']*+)'")

SH: Shell = (
    *_EVERYWHERE,
    _SINGLE,
    _piece(r"\$'((?:[^'\\]++|\\.)*+)'", _c_string),
    _piece(rf'"((?:[^"\\$]++|\\.|\${_PARENTHESES}|\$)*+)"', _in_sh_quotes),
    _piece(f"({_VARIABLE}|{_BACKTICKS})", unfilled),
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
    _piece(f"({_VARIABLE})", unfilled),
    _piece(r"(\\)"),
    _PLAIN,
)


def shell_of(first_line: str) -> Shell:
    """Tell the shell from the prompt, the line continuation or the quotes around the JSON."""
    if re.search(r'^PS\b|\s`\s*$|\{\s*\\?`"', first_line):
        return POWERSHELL
    if re.search(r'^[A-Z]:\\|\^\s*$|\s"\{\s*""|\s\^"', first_line):
        return CMD
    return SH


# A command has an option or an address after the word curl. Prose and curl's own errors do not.
_CURL = re.compile(r"""(?<![\w.-])curl(?:\.exe)?(?=[\s\\^`>]++(?:[-–—'"‘“$%<\[]|[\w.-]++(?:[:/]|\s+-)|\d))""")
_PREAMBLE = re.compile(r"(?:\s*+(?:```|#|export\b).*+\n)*+\s*+(?:.*[$#%>] ?)?")
_MOST_WORDS = 500  # a browser's line has about 50
_LONGEST_PROMPT = 500  # characters before the command, on its line
# A terminal puts these before a command's later lines, and Markdown before those of a quotation.
_LATER_PROMPTS = re.compile(r"""\n(?=(?:>+|More\?)\s+(?:[-'"{^]|http))(?:(?:>+|More\?).*\n?)+""")
_LATER_PROMPT = re.compile(r"^(?:>+|More\?) ?", re.M)
_BLANK = r"[^\S\n]"
_CONTINUED = rf"(?:[\\^]|(?<=\s)`)(?:{_BLANK}++#.*+|{_BLANK}*+)\n"
_OPTION_BELOW = r"\n\s*+(?=(?:-[A-Za-z]|--[a-z][\w-]+)\s)"  # the next line goes on, though its backslash was lost
_GAP = re.compile(rf"(?:{_BLANK}++|{_CONTINUED}\s*+|\\{_BLANK}|\\\Z|#.*+|{_OPTION_BELOW})*+")
_WORD_GOES_ON = re.compile(r"[\\^]\n(?=[^\s-])")
_WORD_ENDS = re.compile(rf"{_CONTINUED}|\\\Z|\\{_BLANK}++-|```")
_REDIRECT = re.compile(r"[\d&]?>>?&?|<<<|<<-?|<(?![\w-]+>)")
_PIPED_DOCUMENT = re.compile(r"""cat\s+<<-?\s*(['"]?)(\w+)\1\s*\|\s*$""")
_QUOTES = ("'", '"', "‘", "’", "“", "”", "$'", '^"')


@dataclass
class CurlCommand:
    """Holds the words and the standard input of one curl command."""

    line: int  # where it starts in the text
    words: list[str] = field(default_factory=list)  # after `curl`
    input_text: str | None = None  # what its standard input would be
    input_file: str | None = None
    end: int = 0


def has_command(text: str) -> bool:
    return bool(_CURL.search(text))


def starts_with_command(text: str) -> bool:
    """Return True if only a code fence, comments or a prompt come before the first curl command."""
    found = _CURL.search(text)
    return bool(found and _PREAMBLE.fullmatch(text[: found.start()]))


def plain_lines(text: str) -> str:
    """Return the text with Unix line ends, and without the prompts on a command's later lines."""
    text = re.sub(r"\r+\n?", "\n", text)
    return _LATER_PROMPTS.sub(lambda lines: _LATER_PROMPT.sub("", lines[0]), text)


def command_starts(text: str) -> Iterator[int]:
    return (found.end() for found in _CURL.finditer(text))


def read_command(text: str, start: int) -> CurlCommand:
    return _Reader(text, start).read()


class _Reader:
    """Reads one command, word by word, from a position in the pasted text."""

    def __init__(self, text: str, start: int) -> None:
        self._text = text
        self._at = start
        self._command = CurlCommand(line=text.count("\n", 0, start) + 1)
        before = text[max(0, start - _LONGEST_PROMPT) : start].rpartition("\n")[2]
        self._shell = shell_of(before + text[start:].partition("\n")[0])
        prompt = before.rpartition("curl")[0]
        self._in_code_span = prompt.endswith("`")
        piped = _PIPED_DOCUMENT.search(prompt)
        self._document = (piped[2], bool(piped[1])) if piped else None  # its last line, and whether it is literal

    def read(self) -> CurlCommand:
        """Read up to a pipe, a semicolon or the end of the command's last line."""
        for _ in range(_MOST_WORDS):
            self._take(_GAP)
            if sign := self._take(_REDIRECT):
                self._redirect(sign)
            elif (word := self._word()) is not None:
                self._command.words.append(word)
            else:
                break
        else:
            message = f"--curl: the command on line {self._command.line} has over {_MOST_WORDS} words."
            raise UsageError(message, "Check the quotes around its body.")
        if self._document:
            self._read_document(*self._document)
        self._command.end = self._at
        return self._command

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        if not found:
            return ""
        self._at = found.end()
        return found[0]

    def _word(self) -> str | None:
        pieces = []
        while (piece := self._piece()) is not None:
            pieces.append(piece)
            self._take(_WORD_GOES_ON)
        if self._text.startswith(_QUOTES, self._at):
            line = self._text.count("\n", 0, self._at) + 1
            hint = "Copy the whole command. An apostrophe between single quotes is written '\\''."
            raise UsageError(f"--curl: a quote on line {line} is never closed.", hint)
        return "".join(pieces) if pieces else None

    def _piece(self) -> str | None:
        if _WORD_ENDS.match(self._text, self._at) or (self._in_code_span and self._text.startswith("`", self._at)):
            return None
        for pattern, meaning in self._shell:
            if found := pattern.match(self._text, self._at):
                self._at = found.end()
                return meaning(found[1])
        return None

    def _redirect(self, sign: str) -> None:
        self._take(_GAP)
        start = self._at
        target = self._word() or ""
        if sign == "<":
            self._command.input_file = target
        elif sign == "<<<":
            self._command.input_text = target + "\n"
        elif sign.startswith("<<"):
            self._document = target, self._text[start : self._at] != target

    def _read_document(self, last_line: str, literal: bool) -> None:
        pattern = re.compile(rf"(?:.*\\\n)*+.*+\n(?s:(.*?))^{_BLANK}*+{re.escape(last_line)}{_BLANK}*+$", re.M)
        found = pattern.match(self._text, self._at)
        if not found:
            message = f"--curl: the here-document of line {self._command.line} never ends."
            raise UsageError(message, "Copy the whole command, with its last line.")
        self._command.input_text = found[1] if literal else here_document(found[1])
        self._at = found.end()
