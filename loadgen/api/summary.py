"""Turns a result into dicts whose keys can also be read as attributes, at any depth."""

from typing import Any

import msgspec
import yaml


class Section(dict[str, Any]):
    """A section is a dict whose keys are also attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None

    def __dir__(self) -> list[str]:
        """List the keys too, so that a notebook can complete them."""
        return [*super().__dir__(), *filter(str.isidentifier, self)]


class Summary(Section):
    """Holds summary.json. Read it as `summary["totals"]["ttft_ms"]["p99"]`, or `summary.totals.ttft_ms.p99`."""

    @property
    def passed(self) -> bool:
        return bool(self.verdict == "passed")


def as_dict(result: msgspec.Struct) -> Summary:
    return Summary(_sections(msgspec.to_builtins(result)))


def _sections(value: Any) -> Any:
    if isinstance(value, dict):
        return Section({key: _sections(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return [_sections(item) for item in value]
    return value


# PyYAML, unlike json, refuses a subclass of dict.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_multi_representer(Section, yaml.SafeDumper.represent_dict)
