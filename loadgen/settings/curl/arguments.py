"""A curl command's words as its options and its URL. No message shows a word, which could be a key."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from loadgen.errors import UsageError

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


class Argument(NamedTuple):
    option: str  # by its long name, where that matters. A word by itself is a URL.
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
            yield from _joined(word[1:], words)
        else:
            yield Argument(URL, word)


def _with_hyphens(word: str) -> str:
    """A word processor makes a dash of one hyphen, or of two."""
    if not word.startswith(("–", "—")):
        return word
    return ("--" if re.fullmatch(r"[a-z][a-z-]{2,}", word[1:]) else "-") + word[1:]


def _joined(letters: str, words: Iterator[str]) -> Iterator[Argument]:
    """As in -sSNd BODY, or -XPOST."""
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
