"""A stored run's options as a command line again."""

import json
import shlex
from collections.abc import Collection

from loadgen.model.run import Run
from loadgen.settings.options import as_flag

# What any command needs to reach the same server.
REACH = ("cacert", "insecure", "proxy", "header", "server_cmd", "restart_cmd", "server_log", "recovery_timeout")
_NOT_AGAIN = ("url", "command", "source", "api_key", "out", "resume", "junit", "notify")
_PERCENTAGES = ("max_error_rate", "max_decay")


def flags(run: Run, only: Collection[str] | None = None, without: Collection[str] = ()) -> list[str]:
    words = []
    for name, value in run.given_options.items():
        if name not in (*_NOT_AGAIN, *without) and (only is None or name in only):
            words += _words(name, value)
    return words


def loadgen_line(*words: str) -> str:
    return shlex.join(["loadgen", *words])


def _words(name: str, value: object) -> list[str]:
    flag = as_flag(name)
    if isinstance(value, bool):
        return [flag if value else as_flag(f"no_{name}")]
    return [word for text in _texts(name, value) for word in (flag, text)]


def _texts(name: str, value: object) -> list[str]:
    """One for each time that the flag is written."""
    if value is None:
        return []
    if isinstance(value, dict) and name == "param":
        return [f"{key}={json.dumps(item)}" for key, item in value.items()]
    if isinstance(value, list):
        texts = list(map(str, value))
        return [",".join(texts)] if name == "levels" else texts
    if isinstance(value, float):
        return [f"{value * 100:.10g}%" if name in _PERCENTAGES else f"{value:.10g}"]
    return [str(value)]
