"""What a column or key may hold, however a data set spells it."""

import re
from enum import StrEnum
from functools import lru_cache


class Role(StrEnum):
    # Those that --column can name.
    PROMPT = "prompt"
    INPUT_TOKENS = "input_tokens"
    OUTPUT_TOKENS = "output_tokens"
    TIMESTAMP = "timestamp"
    # Others that may be the prompt.
    CONVERSATION = "conversation"
    INSTRUCTION = "instruction"
    QUESTION = "question"
    TEXT = "text"
    INPUT = "input"  # a text or a length
    DOCUMENT = "document"
    IDS = "ids"
    BODY = "body"
    TURNS = "turns"
    # What goes with a prompt.
    SYSTEM = "system"
    HISTORY = "history"
    CONTEXT = "context"
    CHOICES = "choices"
    RESPONSE = "response"  # a model's whole answer or, as `output`, its length
    SOLUTION = "solution"  # often one letter, so it says nothing of an answer's length
    BLOCKS = "blocks"
    MEDIA = "media"
    DELAY = "delay"
    MOMENT = "moment"  # a time, which need not be that of arrival


def _timed(*stems: str) -> str:
    units = ("", "s", "sec", "seconds", "ms", "millis", "us", "ns")
    return " ".join(stem + unit for stem in stems for unit in units)


# A spelling in an earlier string is preferred. Two from one string are ambiguous.
_SPELLINGS = {
    Role.PROMPT: ("prompt", "prompts textinput"),
    Role.INPUT_TOKENS: (
        "contexttokens requesttokens inputlength inputlen inputtokens prompttokens promptlen isl",
        "promptlength promptsize numprefilltokens prefilltokens numinputtokens numprompttokens "
        "inputtokencount inputtokenscount prompttokencount prompttokenscount",
    ),
    Role.OUTPUT_TOKENS: (
        "generatedtokens responsetokens outputlength outputlen outputtokens completiontokens osl",
        "maxtokens",
        "responselength responselen completionlength completionlen tokensize numdecodetokens decodetokens "
        "numoutputtokens expectedoutputlen outputtokencount outputtokenscount completiontokencount",
        "maxnewtokens maxcompletiontokens maxoutputtokens",
    ),
    Role.TIMESTAMP: ("timestampms timems", _timed("timestamp"), _timed("arrivaltime"), _timed("time")),
    Role.MOMENT: (
        _timed("arrivedat", "arrival", "arrivaltimestamp", "requesttime", "timestampstartunix", "relativetimestamp"),
        _timed("ts", "starttime", "startedat", "createdat", "created", "datetime", "sentat"),
    ),
    Role.DELAY: (_timed("delay"),),
    Role.CONVERSATION: ("conversations", "messages", "conversation dialog dialogue chat"),
    Role.INSTRUCTION: ("instruction instructions",),
    Role.QUESTION: ("question questions problem query userprompt prompttext inputtext userinput usermessage",),
    Role.TEXT: ("text texts",),
    Role.INPUT: ("input inputs",),
    Role.DOCUMENT: ("article document sentence message", "content"),
    Role.IDS: ("inputids", "prompttokenids", "logits"),
    Role.BODY: ("body", "payload", "request", "params"),
    Role.TURNS: ("turns",),
    Role.SYSTEM: ("system", "systemprompt", "systemmessage"),
    Role.HISTORY: ("history",),
    Role.CONTEXT: ("context", "passage"),
    Role.CHOICES: ("choices", "options"),
    Role.RESPONSE: ("output", "response", "completion", "outputtext", "generation", "chosen"),
    Role.SOLUTION: ("answer answers bestanswer solution target targets",),
    Role.BLOCKS: ("hashids",),
    Role.MEDIA: ("image images audio audios video videos mediapaths",),
}
# A table's header has one of these.
PROMPT_ROLES = (
    *(Role.PROMPT, Role.INSTRUCTION, Role.QUESTION, Role.TEXT, Role.INPUT, Role.DOCUMENT),
    *(Role.CONVERSATION, Role.INPUT_TOKENS),
)
_KNOWN = {
    spelling: (role, rank)
    for role, groups in _SPELLINGS.items()
    for rank, group in enumerate(groups)
    for spelling in group.split()
}


@lru_cache(maxsize=1024)
def plain(key: str) -> str:
    """Its letters and digits in lower case."""
    return re.sub(r"[\W_]", "", key.casefold())


def role_of(key: str) -> Role | None:
    known = _KNOWN.get(plain(key))
    return known[0] if known else None


@lru_cache(maxsize=256)
def by_role(keys: tuple[str, ...]) -> dict[Role, list[str]]:
    """For each role, the keys that have its most preferred spelling."""
    found: dict[Role, list[str]] = {}
    ranked = sorted((_KNOWN[plain(key)], place, key) for place, key in enumerate(keys) if plain(key) in _KNOWN)
    best: dict[Role, int] = {}
    for (role, rank), _, key in ranked:
        if best.setdefault(role, rank) == rank:
            found.setdefault(role, []).append(key)
    return found
