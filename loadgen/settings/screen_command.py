"""A shell command with its programs, flags, numbers, paths and names, and without anything else."""

import re
import shlex
from pathlib import PurePath

from loadgen.settings.harmless import is_harmless, is_name, is_path, names_a_secret
from loadgen.settings.screen import Screen
from loadgen.text import REDACTED

_TOKEN = re.compile(
    r"""(?P<word>(?:[^\s'"\\;&|()<>`]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+)"""
    r"""|(?P<redirect><<+|[<>]+&?)|(?P<end>[;&|()`\n])|(?P<unclosed>['"\\].*)""",
    re.S,
)
_FLAG = re.compile(
    r"--[A-Za-z][\w.-]*|-[A-Za-z][a-z]{0,3}|-[a-z]+(-[a-z]+)+|-(model|config|listen|token|secret|password|apikey)|--?|-\d"
)
_ASSIGNMENT = re.compile(r"(-{0,2}[A-Za-z_][\w.-]*)=(.*)", re.S)
_HEADER = re.compile(r"[A-Za-z][\w-]*:.*", re.S)
# The next word is a program too.
_WRAPPERS = frozenset(["exec", "env", "sudo", "nohup", "setsid", "time", "nice", "then", "do", "else", "if", "{", "!"])
_SHELLS = frozenset(["sh", "bash", "zsh", "dash", "ash", "su"])
# Their arguments are subcommands, and names of services, models and images.
_TAKES_NAMES = re.compile(
    r"docker(-compose)?|podman|kubectl|helm|systemctl|supervisorctl|service|ssh|make|uvx?|conda|(micro)?mamba|poetry"
    r"|vllm|ollama|sglang|trtllm-serve|lmdeploy|litellm|ray|serve|uvicorn|gunicorn|loadgen|pkill|killall|cd"
)
_SWITCHES = frozenset(["--", "-d", "-it", "--rm", "--detach", "--init", "--user", "--now"])  # for those programs
_PASSWORD_FLAGS = {"sshpass": "-p", "mysql": "-p", "redis-cli": "-a", "login": "-p"}
_DEEPEST = 5  # shells within shells


def screen_command(screen: Screen, command: str, depth: int = 0) -> str:
    if depth > _DEEPEST:
        return screen.guess(command)
    return _TOKEN.sub(_Reader(screen, depth).token, command)


def _quoted(word: str) -> str:
    """A variable's name must stay outside the quotes."""
    if pair := _ASSIGNMENT.fullmatch(word):
        return f"{pair[1]}={pair[2] if pair[2] == REDACTED else shlex.quote(pair[2])}"
    return word if word == REDACTED else shlex.quote(word)


class _Reader:
    """Goes through a command word by word, since what a word is depends on those before it."""

    def __init__(self, screen: Screen, depth: int) -> None:
        self._screen = screen
        self._depth = depth
        self._before: list[str] = []  # in this simple command, without their folders
        self._wants_program = True
        self._flag = ""  # that the next word may belong to

    def token(self, token: re.Match[str]) -> str:
        written = token[0]
        if token["unclosed"]:
            return self._screen.key(written) if names_a_secret(self._flag) else self._screen.guess(written)
        if token["end"]:
            self._before = []
            self._wants_program = True
            self._flag = ""
        elif token["redirect"]:
            self._flag = "" if written.startswith("<<") else "file"
        elif word := "".join(shlex.split(written)).strip():
            shown = self._word(word)
            self._before.append(PurePath(word).name)
            if shown != word:
                return _quoted(shown)
        return written

    def _word(self, word: str) -> str:
        flag = self._flag
        if _FLAG.fullmatch(word) and (is_name(word) or not names_a_secret(flag)):
            self._flag = word
            return word
        if names_a_secret(flag) and not word.startswith("--"):  # it may take several
            return self._screen.value(flag, word)
        self._flag = ""
        if self._is_script(flag, word):
            return screen_command(self._screen, word, self._depth + 1)
        if (pair := _ASSIGNMENT.fullmatch(word)) and not is_harmless(flag, word) and pair[2].strip("="):
            return f"{pair[1]}={self._value(pair[1], pair[2])}"
        if pair:
            return self._screen.value(flag, word)
        if self._wants_program and not flag and (is_name(word) or is_path(word) or word in ("{", "}", "!", "[", "[[")):
            self._wants_program = PurePath(word).name in _WRAPPERS
            return word
        return self._value(flag, word)

    def _is_script(self, flag: str, word: str) -> bool:
        if re.fullmatch("-[a-z]*c", flag) and _SHELLS.intersection(self._before):
            return True
        if re.match(r"[\w~./-]+ (.* )?--?[a-z]", word):  # a program and its flags, for whatever runs them
            return True
        return " " in word and not flag and not {"ssh", "eval", "trap", "tmux"}.isdisjoint(self._before)

    def _value(self, flag: str, word: str) -> str:
        screen = self._screen
        if not flag and word.isalpha() and is_name(word) and {"echo", "printf"}.intersection(self._before):
            return REDACTED  # it is not looked for in the log: a plain word that is printed was meant to be read there
        if any(_PASSWORD_FLAGS.get(earlier) == flag for earlier in self._before):
            return screen.key(word)
        if flag in ("-u", "--user", "--proxy-user") and ":" in word and not is_harmless(flag, word):
            return screen.login(word)
        if flag in ("-b", "--cookie") and "=" in word:
            screen.header(f"Cookie: {word}")
            return REDACTED
        if (flag in ("-H", "--header") or ": " in word) and _HEADER.fullmatch(word):
            return screen.header(word) if flag else screen.guess(word)
        if re.fullmatch(r"-[A-Za-z]\S+", word) and not is_harmless("", word[2:]):  # a value joined to its flag
            return word[:2] + screen.guess(word[2:])
        is_argument = (not flag or flag in _SWITCHES) and any(map(_TAKES_NAMES.fullmatch, self._before))
        is_own_flag = "loadgen" in self._before and not names_a_secret(flag)
        if is_argument or is_own_flag:
            flag = "name"
        return screen.value(flag, word)
