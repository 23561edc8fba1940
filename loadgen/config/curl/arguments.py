"""Picks the one curl command that sends a body, parses its options, and refuses what loadgen cannot send.

No message here quotes a word of the command, because any word could be a key.
"""

import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from loadgen.config.curl.words import UNFILLED, CurlCommand, command_starts, has_command, plain_lines, read_command
from loadgen.errors import UsageError
from loadgen.workload.body import LIMIT
from loadgen.workload.textfile import read_text

URL = "--url"
_SHORT = {
    "A": "--user-agent",
    "b": "--cookie",
    "d": "--data",
    "e": "--referer",
    "E": "--cert",
    "F": "--form",
    "G": "--get",
    "H": "--header",
    "k": "--insecure",
    "K": "--config",
    "n": "--netrc",
    "T": "--upload-file",
    "u": "--user",
    "x": "--proxy",
    "X": "--request",
}
_SHORT_WITH_VALUE = frozenset("AbcCdDeEFHKmoPQrtTuUwxXyYz")
_LONG_WITH_VALUE = """
    abstract-unix-socket alt-svc aws-sigv4 cacert capath cert cert-type ciphers config connect-timeout connect-to
    continue-at cookie cookie-jar crlfile curves data data-ascii data-binary data-raw data-urlencode dns-servers doh-url
    dump-header expect100-timeout form form-string header hsts interface json keepalive-time key key-type libcurl
    limit-rate local-port max-filesize max-redirs max-time netrc-file noproxy oauth2-bearer output output-dir
    parallel-max pass pinnedpubkey preproxy proto proto-default proto-redir proxy proxy-cacert proxy-cert proxy-header
    proxy-key proxy-pass proxy-user range rate referer request request-target resolve retry retry-delay retry-max-time
    socks4 socks4a socks5 socks5-hostname speed-limit speed-time stderr tls-max tls13-ciphers trace trace-ascii
    unix-socket upload-file url url-query user user-agent variable write-out
"""
_WITH_VALUE = frozenset(f"--{name}" for name in _LONG_WITH_VALUE.split())
STANDARD_INPUT = "-"
DATA = ("--data", "--data-ascii", "--data-binary", "--data-raw", "--json")
_NO_JSON_POST = ("--form", "--form-string", "--data-urlencode", "--upload-file", "--get")
_UNREAD = (
    "--config",
    "--url-query",
    "--request-target",
    "--variable",
)  # they change the request in ways that loadgen cannot see
# With these, curl signs the request or answers a challenge. It never sends the password itself.
_OTHER_LOGINS = ("--aws-sigv4", "--digest", "--ntlm", "--ntlm-wb", "--negotiate", "--anyauth")
_MOST_COMMANDS = 50  # Only this many are read, because a whole log may be pasted after the line.
_ONLY_JSON = "loadgen sends a JSON body by POST. Give the line that asks the model, with its -d or --json."


class Argument(NamedTuple):
    option: str  # the long name, if loadgen uses the option. A word with no option has --url.
    value: str = ""


def arguments_of(words: list[str]) -> list[Argument]:
    return list(_arguments(iter(words)))


def _arguments(words: Iterator[str]) -> Iterator[Argument]:
    for written in words:
        word = _with_hyphens(written)
        if word.startswith("--"):
            option, sign, value = word.partition("=")
            yield Argument(option, _next(option, words) if option in _WITH_VALUE and not sign else value)
        elif word.startswith("-"):
            yield from _short_options(word[1:], words)
        else:
            yield Argument(URL, word)


def _with_hyphens(word: str) -> str:
    """Undo the dash that a word processor makes of one or two hyphens."""
    if not word.startswith(("–", "—")):
        return word
    return ("--" if re.fullmatch(r"[a-z][a-z-]{2,}", word[1:]) else "-") + word[1:]


def _short_options(letters: str, words: Iterator[str]) -> Iterator[Argument]:
    """Split short options that are written together, as in -sSNd BODY or -XPOST."""
    for place, letter in enumerate(letters):
        option = _SHORT.get(letter, f"-{letter}")
        if letter in _SHORT_WITH_VALUE:
            yield Argument(option, letters[place + 1 :] or _next(f"-{letter}", words))
            return
        yield Argument(option)


def _next(option: str, words: Iterator[str]) -> str:
    value = next(words, None)
    if value is None:
        raise UsageError(f"--curl: the command ends after {option}.", "Copy all of its lines.")
    return value


class Line(NamedTuple):
    """A line is a curl command with its options parsed."""

    command: CurlCommand
    arguments: list[Argument]
    folder: Path  # where the file with the line is

    def values(self, *options: str) -> list[str]:
        return [value for option, value in self.arguments if option in options]

    def has(self, *options: str) -> list[str]:
        return [option for option in options if self.values(option)]


def is_the_line(given: str) -> bool:
    """Return True if --curl was given the command itself, and not the name of a file."""
    return has_command(given) and not _is_file(given)


def read_line(given: str) -> Line:
    if given == STANDARD_INPUT:
        return _checked(_only_line(_standard_input(sys.stdin), Path()))
    if is_the_line(given):
        return _checked(_only_line(given, Path()))
    if len(given.split()) > 1 and not _is_file(given):  # it may be part of a line, with its key
        raise UsageError("--curl names no file, and is no curl line.", "Save the line to a file, and give its path.")
    path = Path(given).expanduser()
    return _checked(_only_line(read_text(path, LIMIT), path.parent))


def needs_a_shell(text: str, where: str, hint: str = "Write its value in its place.") -> UsageError:
    """Return the error for a text that holds shell variables."""
    names = ", ".join(dict.fromkeys(UNFILLED.findall(text)))
    return UsageError(f"--curl: {where} has {names}, which only a shell can fill in. The line is never run.", hint)


def _is_file(given: str) -> bool:
    try:
        return Path(given).expanduser().is_file()
    except (OSError, RuntimeError):  # too long for a file name, or under ~user with no such user
        return False


@lru_cache(maxsize=1)
def _standard_input(stream: TextIO | None) -> str:
    """Read standard input once, and keep it, because each cell of a sweep asks for it."""
    if stream is None:
        return ""
    if stream.isatty():
        print("Paste the curl line, then press Enter and Ctrl-D.", file=sys.stderr)
    try:
        text = stream.read(LIMIT + 1)
        text.encode()
    except (OSError, UnicodeError):
        raise UsageError("--curl: standard input is not UTF-8 text.", "Save the line to a file instead.") from None
    if len(text) > LIMIT:
        raise UsageError(f"--curl: standard input is larger than {LIMIT >> 20} MB.", "Paste only the curl line.")
    return text


def _only_line(text: str, folder: Path) -> Line:
    """Return the one command that sends a body. A bug report often shows a health check too."""
    text = plain_lines(text)
    lines: list[Line] = []
    problems = []
    for start in islice(command_starts(text), _MOST_COMMANDS):
        if lines and start < lines[-1].command.end:
            continue
        try:
            command = read_command(text, start)
            line = Line(command, arguments_of(command.words), folder)
        except UsageError as problem:
            problems.append(problem)
            continue
        if line.has(*DATA, *_NO_JSON_POST, *_UNREAD):
            lines.append(line)
    if len({repr((line.arguments, line.command.input_text)) for line in lines}) > 1:
        places = ", ".join(str(line.command.line) for line in lines)
        raise UsageError(f"--curl: there are several requests, on lines {places}.", "Keep only the one to send.")
    if lines:
        return lines[0]
    if problems:
        raise problems[0]
    if has_command(text):
        raise UsageError("--curl: the line sends no body.", _ONLY_JSON)
    hint = 'In a browser, choose "Copy as cURL". A JSON body by itself goes to --body.'
    raise UsageError("--curl: the text holds no curl command.", hint)


def _checked(line: Line) -> Line:
    for option in line.has(*_NO_JSON_POST):
        raise UsageError(f"--curl: with {option}, the line sends no JSON body.", _ONLY_JSON)
    for option in line.has(*_UNREAD):
        raise UsageError(f"--curl: loadgen does not follow {option}.", "Write what it stands for into the line.")
    for option in line.has(*_OTHER_LOGINS):
        hint = "Remove that option and --user from the line. If the server takes a key, give it with --api-key."
        raise UsageError(f"--curl: loadgen cannot log in as {option} does.", hint)
    if any(method.upper() != "POST" for method in line.values("--request")[-1:]):
        raise UsageError("--curl: the line's method is not POST.", _ONLY_JSON)
    urls = line.values(URL)
    if not urls:
        raise UsageError("--curl: the line has no URL.", "Copy all of its lines.")
    if len(urls) > 1:
        if alone := [url for url in urls if UNFILLED.fullmatch(url)]:
            raise needs_a_shell("".join(alone), "the line")
        hint = "Check its quotes, and put the output on lines of its own. An apostrophe in quotes is written '\\''."
        raise UsageError(f"--curl: the line has {len(urls)} words that belong to no option, where one URL goes.", hint)
    return line
