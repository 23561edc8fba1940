"""Find the curl commands in pasted text, and split one into its words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from loadgen.errors import UsageError
from loadgen.settings.curl.quoting import here_document, shell_of

# In prose and in curl's own errors, the name is followed by neither an option nor an address.
_CURL = re.compile(r"""(?<![\w.-])curl(?:\.exe)?(?=[\s\\^`>]++(?:[-–—'"‘“$%<\[]|[\w.-]++(?:[:/]|\s+-)|\d))""")
_PREAMBLE = re.compile(r"(?:\s*+(?:```|#|export\b).*+\n)*+\s*+(?:.*[$#%>] ?)?")
_MOST_WORDS = 500  # a browser's line has about 50
_LONGEST_PROMPT = 500  # characters before the command, on its line
# A terminal puts these before a command's later lines, and Markdown before those of a quotation.
_LATER_PROMPTS = re.compile(r"""\n(?=(?:>+|More\?)\s+(?:[-'"{^]|http))(?:(?:>+|More\?).*\n?)+""")
_LATER_PROMPT = re.compile(r"^(?:>+|More\?) ?", re.M)
_BLANK = r"[^\S\n]"
_CONTINUED = rf"(?:[\\^]|(?<=\s)`)(?:{_BLANK}++#.*+|{_BLANK}*+)\n"
_OPTION_BELOW = r"\n\s*+(?=(?:-[A-Za-z]|--[a-z][\w-]+)\s)"  # a web page has eaten the backslash
_GAP = re.compile(rf"(?:{_BLANK}++|{_CONTINUED}\s*+|\\{_BLANK}|\\\Z|#.*+|{_OPTION_BELOW})*+")
_WORD_GOES_ON = re.compile(r"[\\^]\n(?=[^\s-])")
_WORD_ENDS = re.compile(rf"{_CONTINUED}|\\\Z|\\{_BLANK}++-|```")
_REDIRECT = re.compile(r"[\d&]?>>?&?|<<<|<<-?|<(?![\w-]+>)")
_PIPED_DOCUMENT = re.compile(r"""cat\s+<<-?\s*(['"]?)(\w+)\1\s*\|\s*$""")
_QUOTES = ("'", '"', "‘", "’", "“", "”", "$'", '^"')


@dataclass
class Command:
    line: int  # where it starts in the text
    words: list[str] = field(default_factory=list)  # after `curl`
    input_text: str | None = None  # what its standard input would be
    input_file: str | None = None
    end: int = 0


def has_command(text: str) -> bool:
    return bool(_CURL.search(text))


def starts_with_command(text: str) -> bool:
    """After nothing but a fence, comments and a prompt."""
    found = _CURL.search(text)
    return bool(found and _PREAMBLE.fullmatch(text[: found.start()]))


def plain_lines(text: str) -> str:
    """With the line ends of Unix, and with no prompts but a command's first."""
    text = re.sub(r"\r+\n?", "\n", text)
    return _LATER_PROMPTS.sub(lambda lines: _LATER_PROMPT.sub("", lines[0]), text)


def command_starts(text: str) -> Iterator[int]:
    return (found.end() for found in _CURL.finditer(text))


def read_command(text: str, start: int) -> Command:
    return _Reader(text, start).read()


class _Reader:
    def __init__(self, text: str, start: int) -> None:
        self._text = text
        self._at = start
        self._command = Command(line=text.count("\n", 0, start) + 1)
        before = text[max(0, start - _LONGEST_PROMPT) : start].rpartition("\n")[2]
        self._shell = shell_of(before + text[start:].partition("\n")[0])
        prompt = before.rpartition("curl")[0]
        self._in_code_span = prompt.endswith("`")
        piped = _PIPED_DOCUMENT.search(prompt)
        self._document = (piped[2], bool(piped[1])) if piped else None  # its last line, and whether it is literal

    def read(self) -> Command:
        """Up to a pipe, a semicolon or the end of its last line."""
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
