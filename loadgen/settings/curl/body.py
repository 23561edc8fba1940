"""The body of a curl line."""

import json
import re
from contextlib import suppress
from pathlib import Path

from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.protocols.table import protocol_of
from loadgen.settings.curl.line import DATA, Line, unknown
from loadgen.settings.curl.quoting import HOLE
from loadgen.text import one_line
from loadgen.workload.body import LIMIT
from loadgen.workload.textfile import read_text

_OWN_INPUT = ("-", "/dev/stdin")
_DROP_LINE_BREAKS = ("--data", "--data-ascii")  # as curl does, from a file
_STRAIGHT = str.maketrans("“”„″\xa0", '"""" ')
_MEND_VARIABLE = "Write its value in its place, or save the body to a file and write -d @FILE."


def body_of(line: Line, said: list[str]) -> tuple[str, Json]:
    """The text to send, and its meaning. What the user should know of it is added to `said`."""
    parts = [_part(line, option, value, said) for option, value in line.arguments if option in DATA]
    if len(parts) > 1 and line.has(*DATA) != ["--json"]:
        raise UsageError("--curl: the line has several -d, which curl sends as a form.", "Give one JSON body.")
    text = _mended("".join(parts), said)
    return text, _fields(text)


def _part(line: Line, option: str, value: str, said: list[str]) -> str:
    _filled(value)
    if option == "--data-raw" or not value.startswith("@"):
        return value
    name = value[1:]
    command = line.command
    if name not in _OWN_INPUT:
        text = _read(name, line.folder, said)
    elif command.input_text is not None:
        text = _filled(command.input_text)
    elif command.input_file:
        text = _read(_filled(command.input_file), line.folder, said)
    else:
        hint = "Write the JSON after -d, or save it and write -d @FILE."
        raise UsageError("--curl: the line takes its body from a pipe, and no part of it is run.", hint)
    return re.sub("[\r\n]", "", text) if option in _DROP_LINE_BREAKS else text


def _filled(text: str) -> str:
    if HOLE.search(text):
        raise unknown(text, "the body", _MEND_VARIABLE)
    return text


def _read(name: str, folder: Path, said: list[str]) -> str:
    """Somebody else wrote the line, so it may not send just any of the user's files, nor any without a word."""
    path = _found(name, folder)
    text = read_text(path, LIMIT, newline="")
    if not (_lies_open_in(Path(), path) or _lies_open_in(folder, path) or _has_prompt(text)):
        message = f"--curl: the line would send {path}, which has no prompt, and is hidden or outside this folder."
        raise UsageError(message, "If that is what you want, copy it here and name the copy in the line.")
    said.append(f"The curl line's body was read from {path} ({path.stat().st_size:,} bytes).")
    return text


def _found(name: str, folder: Path) -> Path:
    """Where curl would look, or else beside the line's own file."""
    for start in (Path(), folder):
        with suppress(OSError, RuntimeError, ValueError):
            if (path := start / Path(name).expanduser()).is_file():
                return path.resolve()
    message = f"--curl: the line reads its body from {one_line(name)}, and there is no such file."
    raise UsageError(message, "Put it in this folder or beside the line's file, or write the JSON after -d.")


def _lies_open_in(folder: Path, path: Path) -> bool:
    folder = folder.resolve()
    if folder == folder.parent or not path.is_relative_to(folder):
        return False
    return not any(step.startswith(".") for step in path.relative_to(folder).parts)


def _has_prompt(text: str) -> bool:
    with suppress(UsageError):
        return protocol_of(_fields(text)) is not None
    return False


def _mended(text: str, said: list[str]) -> str:
    """Only what is no JSON as it stands: a prompt's own curly quotes stay."""
    if re.match(r'\s*\{\s*\\"', text):  # Windows PowerShell needs this for every program that it starts
        return re.sub(r'(?<!\\)(\\++)"', lambda run: "\\" * (len(run[1]) // 2) + '"', text)
    if _is_json(text) or not _is_json(straight := text.translate(_STRAIGHT)):
        return text
    said.append("The curl line's body had curly quotes or no-break spaces, which were made plain.")
    return straight


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _fields(text: str) -> Json:
    hint = "Check its quotes and commas, and fill in what its writer left out."
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"its line {error.lineno}, column {error.colno}"
        raise UsageError(f"--curl: the body is not JSON at {where} ({error.msg}).", hint) from None
    except (ValueError, RecursionError):
        raise UsageError("--curl: the body is nested too deeply, or has a number too long to read.") from None
    if not isinstance(fields, dict):
        raise UsageError("--curl: the body is not a JSON object.", "A file of several requests goes to --data.")
    return fields
