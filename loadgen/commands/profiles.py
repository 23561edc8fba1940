"""`loadgen profiles`"""

import re
from dataclasses import replace
from pathlib import Path

from loadgen.model.endpoint import Dialect, Endpoint
from loadgen.protocols.table import DEFAULT
from loadgen.report import preview
from loadgen.report.tables import Table
from loadgen.report.words import data_files, refusals
from loadgen.runner.workloads import asked_workload
from loadgen.server.agree import calibration_for
from loadgen.settings.curl.words import starts_with_command
from loadgen.settings.parse import completed, parse_values
from loadgen.workload.data.parquet import is_parquet
from loadgen.workload.profile_file import builtin_profiles, load_profile
from loadgen.workload.synthetic import Synthetic
from loadgen.workload.textfile import open_text
from loadgen.workload.workloads import DataWorkload, ProfileWorkload

_PASTED_SUFFIXES = ("", ".txt", ".sh", ".curl", ".md", ".bat", ".cmd", ".ps1")
_ANY_HOST = "server"
_SNIFFED = 1 << 16
_REQUESTS_KEY = re.compile(r'(?m)(^[ \t]*requests|^\s*\{?\s*"requests"|", *"requests")\s*:\s*($|\[|#)')


def listing() -> Table:
    return preview.profiles_table({name: load_profile(name) for name in builtin_profiles()})


def file_of(name: str | None) -> str:
    builtin = builtin_profiles()
    if name not in builtin:
        raise refusals.not_built_in(list(builtin))
    return builtin[name].read_text()


def preview_of(name: str, seed: int, **options: object) -> list[str]:
    """`options` are those of a run, and None where they are not given."""
    if _is_curl_line(name):
        settings = completed(parse_values({"url": _ANY_HOST, "curl": name}))
        return preview.describe_line(settings, _ANY_HOST)
    given = {option: value for option, value in options.items() if value is not None}
    settings = parse_values({"url": "", "profile" if _is_profile(name) else "data": name, **given})
    workload = asked_workload(settings)
    if isinstance(workload, DataWorkload):
        untimed = data_files.unclear_times(workload.file.reading.timing)
        workload = replace(workload, once=True, max_gap=0.0 if untimed else workload.max_gap)
    calibration = calibration_for(workload.window or settings.context_window)
    workload.check_fit(seed, calibration)
    source = workload.source(seed, Endpoint(dialect=Dialect(api=DEFAULT.name), calibration=calibration))
    if isinstance(source, Synthetic):
        source = replace(source, with_pixels=False)
    kinds = preview.describe_profile(workload.profile) if isinstance(workload, ProfileWorkload) else []
    said = ["", *workload.notices] if workload.notices else []
    return [*kinds, *preview.describe_sample(source, calibration.window), *said]


def _is_curl_line(name: str) -> bool:
    """As a data file, each of its lines would be a prompt."""
    path = Path(name).expanduser()
    if not path.is_file() or path.suffix.lower() not in _PASTED_SUFFIXES or is_parquet(path):
        return False
    with open_text(path) as file:
        return starts_with_command(file.read(_SNIFFED))


def _is_profile(name: str) -> bool:
    """A missing file counts as one, since that message also lists the built-in names."""
    path = Path(name).expanduser()
    if name in builtin_profiles() or not path.is_file() or path.suffix.lower() in (".yaml", ".yml"):
        return True
    if is_parquet(path):
        return False
    with open_text(path) as file:
        return bool(_REQUESTS_KEY.search(file.read(_SNIFFED)))
