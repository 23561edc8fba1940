"""Fewer choices than `n`. One that began and never finished needs no check: it is plainly cut short."""

from loadgen.checks.check import Answered


def find(answered: Answered) -> str | None:
    wanted = answered.options.get("n")
    if type(wanted) is not int or not answered.answer.needs_finish:
        return None
    got = len(answered.choices)
    return f"{got} of {wanted} choices" if got < wanted else None
