"""Which options go with which axis of a ramp."""

from loadgen.errors import UsageError
from loadgen.model.axis import AXES, CONCURRENCY, INPUT_TOKENS, OUTPUT_TOKENS, RATE, Axis
from loadgen.settings.options import Settings, as_flag

_SETS_ITS_LENGTHS = "Use a profile, or no workload, since loadgen must write the prompts."
_ON_A_LENGTH = {
    "max_concurrency": "Hold the concurrency with -c, and bound the length with --range.",
    "arrivals": "That is for --axis rate.",
    "curl": _SETS_ITS_LENGTHS,
    "body": _SETS_ITS_LENGTHS,
    "data": _SETS_ITS_LENGTHS,
}
_THE_RAMP_SETS_IT = "The ramp sets it. Bound it with --range LOW..HIGH."
_UNFIT: dict[Axis, dict[str, str]] = {
    CONCURRENCY: {"concurrency": _THE_RAMP_SETS_IT, "arrivals": "That is for --axis rate."},
    RATE: {
        "concurrency": "A rate has no fixed concurrency.",
        "max_concurrency": "Bound the rate with --range LOW..HIGH.",
        "rounds": "Hold each rate for a set time with --level-duration.",
    },
    INPUT_TOKENS: {"input_tokens": _THE_RAMP_SETS_IT, **_ON_A_LENGTH},
    OUTPUT_TOKENS: {"output_tokens": _THE_RAMP_SETS_IT, **_ON_A_LENGTH},
}


def check_axis(settings: Settings) -> None:
    axis = AXES[settings.axis]
    for option in settings.given(*_UNFIT[axis]):
        raise UsageError(f"{as_flag(option)} cannot be combined with --axis {axis.name}.", _UNFIT[axis][option])
