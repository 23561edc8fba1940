"""A planted bug, and how one is written: `TRIGGER[,TRIGGER...]:EFFECT`."""

from typing import NamedTuple

from loadgen.sim.effects import EFFECTS, Effect, Strike
from loadgen.sim.generation import Generation, Refusal
from loadgen.sim.state import State
from loadgen.sim.triggers import FIELD_NAME, FIELD_VALUE, NO_ARGUMENT, TRIGGERS, Argument, Moment, Trigger


class Condition(NamedTuple):
    trigger: Trigger
    argument: Argument


class Bug(NamedTuple):
    conditions: list[Condition]
    moment: Moment
    effect: Effect
    amount: float

    def strike_if_due(self, state: State, generation: Generation) -> None:
        """Every condition must hold, and the first gives the error its words."""
        reasons = []
        for trigger, argument in self.conditions:
            if self.moment is Moment.STARTUP and trigger.moment is not Moment.STARTUP:
                continue  # there is no request to look at yet
            reason = trigger.reason(state, generation, argument)
            if reason is None:
                return
            reasons.append(reason)
        error = Refusal(self._status(), reasons[0])
        self.effect.apply(state, Strike(generation, error, self.amount))

    def _status(self) -> int:
        if any(condition.trigger.blames_client for condition in self.conditions):
            return 400
        return 500


def parse_bug(text: str) -> Bug:
    """Raises ValueError, with words for the user."""
    when, _, what = text.rpartition(":")
    effect_name, _, written_amount = what.partition("=")
    if not when or effect_name not in EFFECTS:
        raise ValueError(f"{text!r} does not end in :EFFECT")
    conditions = _parse_conditions(when)
    effect = EFFECTS[effect_name]
    amount = effect.default_amount
    if written_amount:
        amount = float(written_amount)
    return Bug(conditions, _moment_of(conditions), effect, amount)


def _parse_conditions(text: str) -> list[Condition]:
    conditions = {}  # by name, so that a trigger written twice keeps its last argument
    for part in text.split(","):
        name, _, value = part.strip().partition("=")
        if name not in TRIGGERS:
            raise ValueError(f"there is no trigger {name!r}")
        trigger = TRIGGERS[name]
        try:
            conditions[name] = Condition(trigger, _parse_argument(value, trigger.form))
        except ValueError:
            raise ValueError(f"write {_usage(name)}") from None
    return list(conditions.values())


def _parse_argument(value: str, form: str) -> Argument:
    if bool(value) != bool(form) or value.count("+") != form.count("+"):
        raise ValueError(value)
    if form in (FIELD_NAME, NO_ARGUMENT):
        return Argument(name=value)
    if form == FIELD_VALUE:
        name, written = value.split("+")
        return Argument(name=name, value=written)
    return Argument(numbers=tuple(float(number) for number in value.split("+")))


def _moment_of(conditions: list[Condition]) -> Moment:
    named = {condition.trigger.moment for condition in conditions}
    return next(moment for moment in Moment if moment in named)


def _usage(name: str) -> str:
    form = TRIGGERS[name].form
    if form == NO_ARGUMENT:
        return name
    return f"{name}={form}"


HELP = (
    "Plant a bug, such as in-flight=23:exit. Join triggers with commas; all must hold. "
    f"Triggers: {', '.join(map(_usage, TRIGGERS))}. Effects: {', '.join(EFFECTS)}. "
    "slow=F is F times slower; decay=F adds F of the idle time each second."
)
