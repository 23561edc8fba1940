"""The line that runs repro.py. The script takes no flags, so the way to the server is in its environment."""

import shlex
from itertools import pairwise

from loadgen.model.run import Run
from loadgen.report.words.commandline import Variable, flags, script_line
from loadgen.settings.options import as_flag


def script_command(script: str, run: Run) -> str:
    words = [f"SSL_CERT_FILE={path}" for path in _values(run, "cacert")]
    headers = _values(run, "header")
    if headers and not any(isinstance(header, Variable) for header in headers):  # `script_line` asks for hidden ones
        words.append("LOADGEN_HEADERS=" + "'\n'".join(headers))
    words += [f"LOADGEN_PROXY={proxy}" for proxy in _values(run, "proxy")]
    if run.settings.get("insecure"):
        words.append("LOADGEN_INSECURE=1")
    return " ".join([*words, script_line(script, run)])


def _values(run: Run, option: str) -> list[str]:
    """Quoted for the shell."""
    values = [value for flag, value in pairwise(flags(run, [option])) if flag == as_flag(option)]
    return [value if isinstance(value, Variable) else shlex.quote(value) for value in values]
