"""--column ROLE=NAME"""

from typing import Annotated

from pydantic import BeforeValidator

from loadgen.text import either

ROLES = ("prompt", "input_tokens", "output_tokens", "timestamp")


def _columns(value: object) -> object:
    pairs = [value] if isinstance(value, str) else value
    if isinstance(pairs, list | tuple):
        given = {str(pair).partition("=")[::2] for pair in pairs}
        pairs = dict(sorted(given))
        if len(pairs) < len(given):
            raise ValueError("a role is given twice; join the columns of one prompt as prompt=context+question")
    if isinstance(pairs, dict) and not all(role in ROLES and name for role, name in pairs.items()):
        raise ValueError(f"write it as ROLE=NAME, where ROLE is {either(ROLES)}")
    if isinstance(pairs, dict) and {"prompt", "input_tokens"} <= pairs.keys():
        raise ValueError("give prompt to send a column's text, or input_tokens for synthetic text, but not both")
    return pairs


Columns = Annotated[dict[str, str], BeforeValidator(_columns)]
