"""One name for each column or key, however a data set spells it."""

import re
from functools import lru_cache

INPUT = "input"
OUTPUT = "output"
TEXT = "text"
TIME = "time"
TIME_MS = "time_ms"
BLOCKS = "blocks"
IDS = "ids"
MEDIA = "media"
DELAY = "delay"

ESSENTIAL = (INPUT, OUTPUT, TEXT, TIME, TIME_MS)  # a table has each at most once, and then in every row

_SPELLINGS = {
    INPUT: "contexttokens requesttokens inputlength inputlen inputtokens prompttokens promptlen isl",
    OUTPUT: "generatedtokens responsetokens outputlength outputlen outputtokens completiontokens maxtokens osl",
    TEXT: "prompt prompts text texts textinput",
    TIME: "timestamp timestamps time arrivaltime",
    TIME_MS: "timestampms timems",
    BLOCKS: "hashids",
    IDS: "inputids logits",
    MEDIA: "image images audio audios video videos mediapaths",
}


@lru_cache(maxsize=1024)
def name_of(key: str) -> str:
    """One of the names above, or else the key's letters and digits in lower case."""
    plain = re.sub(r"[^a-z0-9]", "", key.lower())
    return _names().get(plain, plain)


@lru_cache(maxsize=1)
def _names() -> dict[str, str]:
    names = {}
    for name, spellings in _SPELLINGS.items():
        for spelling in spellings.split():
            names[spelling] = name
    return names
