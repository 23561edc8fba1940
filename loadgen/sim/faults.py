"""The bugs that can be planted: `TRIGGER[,TRIGGER...]:EFFECT`."""

from typing import NamedTuple

# trigger -> the form of its value
TRIGGERS = {
    "in-flight": "N",  # more than N requests in flight
    "tokens": "N",  # more than N prompt tokens in flight
    "pair": "IN+OUT",  # a prompt above IN tokens beside another request with max_tokens above OUT
    "prompt": "N",  # one prompt above N tokens
    "work": "N",  # more than N requests since the start
    "time": "SECONDS",  # that long after the first request
    "until": "SECONDS",  # and no longer than that
    "chance": "P",
    "prefix-hits": "N",  # more than N prompts whose opening was cached
    "evictions": "N",  # more than N reused prefixes pushed out of the cache
    "cancel": "N",  # the Nth client hangs up
    "turns": "N",  # a conversation of more than N questions
    "param": "NAME",  # a request sets this field
    "mixed": "NAME",  # requests in flight differ in this field
    "always": "",
    "startup": "",
}
EFFECTS = (
    "exit",
    "error",
    "batch-error",
    "cut",
    "short",
    "drop",
    "hang",
    "dead",
    "queue-full",
    "slow",
    "decay",
    "leak",
    "garbage",
)
HELP = (
    "Plant a bug, such as in-flight=23:exit. Join triggers with commas; all must hold. Triggers: "
    + ", ".join(f"{name}={form}" if form else name for name, form in TRIGGERS.items())
    + f". Effects: {', '.join(EFFECTS)}. slow=F is F times slower; decay=F adds F of the idle time each second."
)


class Fault(NamedTuple):
    triggers: dict[str, tuple[float, ...] | str]
    effect: str
    amount: float


def parse_fault(text: str) -> Fault:
    conditions, _, outcome = text.rpartition(":")
    effect, _, amount = outcome.partition("=")
    if not conditions or effect not in EFFECTS:
        raise ValueError(f"{text!r} does not end in :EFFECT")
    triggers: dict[str, tuple[float, ...] | str] = {}
    for condition in conditions.split(","):
        name, _, value = condition.strip().partition("=")
        if (form := TRIGGERS.get(name)) is None:
            raise ValueError(f"there is no trigger {name!r}")
        try:
            triggers[name] = value if form in ("NAME", "") else tuple(map(float, value.split("+")))
        except ValueError:
            value = ""
        if bool(value) != bool(form) or value.count("+") != form.count("+"):
            raise ValueError(f"write {name}={form}".rstrip("="))
    return Fault(triggers, effect, float(amount or (3 if effect == "slow" else 0.2)))
