"""--column ROLE=NAME"""

from typing import Annotated

from pydantic import BeforeValidator

from loadgen.text import either

ROLES = ("prompt", "input_tokens", "output_tokens", "timestamp")


def _columns(value: object) -> object:
    pairs = [value] if isinstance(value, str) else value
    if isinstance(pairs, list | tuple):
        pairs = dict(str(pair).partition("=")[::2] for pair in pairs)
    if isinstance(pairs, dict) and not all(role in ROLES and name for role, name in pairs.items()):
        raise ValueError(f"write it as ROLE=NAME, where ROLE is {either(ROLES)}")
    return pairs


Columns = Annotated[dict[str, str], BeforeValidator(_columns)]
