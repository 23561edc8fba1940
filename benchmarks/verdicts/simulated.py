"""The cases on the simulator. Each truth follows from what was planted, never from what loadgen says."""

from typing import Any

from benchmarks.verdicts.case import HEALTHY, Case, Simulated, fails
from loadgen.sim.compose import HABITS

# It takes no time, and each burst is in flight together, so a level is exact however busy the machine is.
_TOGETHER = "--barrier 2 --ttft-ms 0 --prefill-ms 0 --tpot-ms 0"
# For where requests must go on overlapping after the first burst, or a client must have time to hang up.
_PACED = "--ttft-ms 20 --prefill-ms 0 --tpot-ms 0.5"


def _flags(words: str) -> str:
    return " ".join(f"--fault {word}" if ":" in word else f"--habit {word}" for word in words.split())


def exact(faults_and_habits: str = "") -> Simulated:
    return Simulated(f"{_TOGETHER} {_flags(faults_and_habits)}")


def paced(faults_and_habits: str = "") -> Simulated:
    return Simulated(f"{_PACED} {_flags(faults_and_habits)}")


def asking(*fields: dict[str, Any]) -> dict[str, Any]:
    return {"param": {name: value for group in fields for name, value in group.items()}}


_TRIP = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": _TRIP}}}
TOOL = {"tools": [{"type": "function", "function": {"name": "plan", "parameters": _TRIP}}], "tool_choice": "required"}
CHOICES = {"n": 2}
LOGPROBS = {"logprobs": True, "top_logprobs": 2}
STOP = {"stop": ["THE END"]}
GREEDY = {"temperature": 0}

_LENGTHS = {"input_tokens": 40, "output_tokens": 48}  # room for a marker, and for a loop to show
RAMP = _LENGTHS | {"max_concurrency": 16}
RUN = _LENGTHS | {"concurrency": 8, "requests": 64}
# The simulator shares its cores with other runs, so it really does slow down now and then.
SOAK = _LENGTHS | {"concurrency": 4, "duration": 2, "max_decay": "100000%"}
CANARIES = {"check_content": True}
IMPATIENT = {"first_token_timeout": 1.5, "stall_timeout": 1.5}
LONG = RAMP | {"input_tokens": 500, "output_tokens": 8}
VARIED = RAMP | {"input_tokens": "40..119"}
HANG_UPS = {"profile": "cancellations", "max_concurrency": 16}
_ROWS = [f"question {row} {'again ' * (200 if row == 20 else 10)}" for row in range(100)]
ONE_LONG_ROW = {"data": _ROWS, "output_tokens": 8, "max_concurrency": 16}
EVERY_HABIT = " ".join(HABITS)
MODEL_HABITS = "loops rambles mute ties thinks"

_LIMITS = [
    Case("limit-exit", exact("in-flight=5:exit"), "ramp", RAMP, fails("load", 6)),
    Case("limit-error", exact("in-flight=10:error"), "ramp", RAMP, fails("load", 11, outcome="server_error")),
    Case("limit-batch-error", exact("in-flight=1:batch-error"), "ramp", RAMP, fails("load", 2)),
    Case("limit-dead", exact("in-flight=6:dead"), "ramp", RAMP, fails("load", 7, outcome="server_error")),
    Case("limit-hang", exact("in-flight=1:hang"), "ramp", RAMP | IMPATIENT, fails("load", 2, outcome="timeout")),
    Case("limit-stall", exact("in-flight=3:stall"), "ramp", RAMP | IMPATIENT, fails("load", 4, outcome="timeout")),
    Case("limit-cut", exact("in-flight=5:cut"), "ramp", RAMP, fails("load", 6, outcome="truncated")),
    Case("limit-drop", exact("in-flight=8:drop"), "ramp", RAMP, fails("load", 9, outcome="disconnected")),
    Case("limit-queue-full", exact("in-flight=4:queue-full"), "ramp", RAMP, fails("load", 5, outcome="throttled")),
    Case("limit-triton", exact("in-flight=5:error"), "ramp", RAMP | {"api": "triton"}, fails("load", 6)),
    Case("limit-run", exact("in-flight=7:error"), "run", RUN, fails(outcome="server_error")),
    Case("budget-exit", exact("tokens=3250:exit"), "ramp", LONG, fails("load", 7)),
    Case("budget-error", exact("tokens=5250:batch-error"), "ramp", LONG, fails("load", 11)),
]
_OTHER_CAUSES = [
    Case("request-row", exact("prompt=150:exit"), "ramp", ONE_LONG_ROW, fails("request")),
    Case("request-band-exit", exact("band=90+99:exit"), "ramp", VARIED, fails("request")),
    Case("request-band-error", exact("band=90+99:error"), "ramp", VARIED, fails("request")),
    Case("request-param", exact("param=top_k:dead"), "ramp", RAMP | asking({"top_k": 5}), fails("request")),
    Case("wear-work-exit", exact("work=60:exit"), "ramp", RAMP, fails("history")),
    Case("wear-work-dead", exact("work=40:dead"), "ramp", RAMP, fails("history")),
    Case("wear-cancel", paced("cancel=5:exit"), "ramp", HANG_UPS, fails("history")),
    Case("chance-error", exact("chance=0.05:error"), "ramp", RAMP | {"rounds": 6}, fails("chance")),
    Case("chance-cut", exact("chance=0.05:cut"), "ramp", RAMP | {"rounds": 6}, fails("chance")),
    Case("soak-exit", paced("work=60:exit"), "soak", SOAK | {"requests": 80, "duration": 20}, fails()),
    Case("soak-stall", paced("in-flight=1,every=10:stall"), "soak", SOAK | {"grace": 5}, fails()),
]
_WRONG_ANSWERS = [
    Case("answer-empty", exact("in-flight=5:empty"), "ramp", RAMP, fails("load", 6, "empty")),
    Case("answer-garbage", exact("in-flight=5:garbage"), "ramp", RAMP, fails("load", 6, "garbage")),
    Case("answer-salad", exact("in-flight=2:salad"), "ramp", RAMP, fails("load", 3, "garbage")),
    Case("answer-schema", exact("in-flight=5:schema"), "ramp", RAMP | asking(SCHEMA), fails("load", 6, "schema")),
    Case("answer-tool", exact("in-flight=4:schema"), "ramp", RAMP | asking(TOOL), fails("load", 5, "schema")),
    Case("answer-choices", exact("in-flight=3:choices"), "ramp", RAMP | asking(CHOICES), fails("load", 4, "choices")),
    Case(
        "answer-logprobs", exact("in-flight=2:logprobs"), "ramp", RAMP | asking(LOGPROBS), fails("load", 3, "logprobs")
    ),
    Case("answer-nan", exact("in-flight=4:nan"), "ramp", RAMP | asking(LOGPROBS), fails("load", 5, "logprobs")),
    Case("answer-stop", exact("in-flight=6:stop"), "ramp", RAMP | asking(STOP), fails("load", 7, "stop")),
    Case("answer-usage", exact("in-flight=5:usage"), "ramp", RAMP, fails("load", 6, "usage")),
    Case("answer-leak", exact("in-flight=5:leak"), "ramp", RAMP | CANARIES, fails("load", 6, "crosstalk")),
    # Only a canary can show drift, and only if the fault strikes that very request. So no level is defined.
    Case("answer-drift", paced("in-flight=2:drift"), "ramp", RAMP | CANARIES, fails("load", check="drift")),
    Case("answer-unstreamed", exact("in-flight=5:empty"), "ramp", RAMP | {"stream": False}, fails("load", 6, "empty")),
    Case("answer-triton", exact("in-flight=2:garbage"), "ramp", RAMP | {"api": "triton"}, fails("load", 3, "garbage")),
    Case("answer-run-garbage", exact("in-flight=5:garbage"), "run", RUN, fails(check="garbage")),
    Case("answer-run-schema", exact("in-flight=5:schema"), "run", RUN | asking(SCHEMA), fails(check="schema")),
    Case("answer-soak-empty", paced("in-flight=2:empty"), "soak", SOAK, fails(check="empty")),
    Case("answer-soak-drift", paced("in-flight=1:drift"), "soak", SOAK, fails(check="drift")),
    Case("poison-level", exact("in-flight=5:poison"), "ramp", RAMP, fails("load", 6, "garbage")),
    Case("poison-wear", exact("work=60:poison"), "ramp", RAMP, fails("history", check="garbage")),
    Case("poison-soak", paced("in-flight=3:poison"), "soak", SOAK, fails(check="garbage")),
]
_FAULTS_AMONG_HABITS = [
    Case(
        "both-error", exact(f"in-flight=5:error {EVERY_HABIT}"), "ramp", RAMP, fails("load", 6, outcome="server_error")
    ),
    Case("both-rambles", exact("in-flight=5:garbage rambles"), "ramp", RAMP, fails("load", 6, "garbage")),
    Case("both-thinks", exact("in-flight=5:salad thinks pings"), "ramp", RAMP, fails("load", 6, "garbage")),
    Case("both-loops", exact("in-flight=5:empty loops"), "ramp", RAMP, fails("load", 6, "empty")),
    Case("both-mute", exact("in-flight=2:garbage mute"), "run", RUN, fails(check="garbage")),
    Case("both-ties", paced("in-flight=1:drift ties"), "soak", SOAK, fails(check="drift")),
]
_HEALTHY = [
    Case("healthy", exact(), "ramp", RAMP, HEALTHY),
    Case("healthy-canaries", paced(), "ramp", RAMP | CANARIES, HEALTHY),
    Case("healthy-at-the-limit", exact("in-flight=16:exit"), "ramp", RAMP | CANARIES, HEALTHY),
    Case("healthy-features", exact(), "ramp", RAMP | asking(SCHEMA, CHOICES, LOGPROBS, STOP), HEALTHY),
    Case("healthy-tool", exact(), "ramp", RAMP | asking(TOOL), HEALTHY),
    Case("healthy-stops-early", exact(), "ramp", RAMP | asking({"stop": [" the", " a"]}), HEALTHY),
    Case("healthy-json-cut-off", exact(), "ramp", RAMP | asking(SCHEMA) | {"output_tokens": "2..6"}, HEALTHY),
    Case("healthy-hang-ups", paced(), "ramp", HANG_UPS, HEALTHY),
    Case("healthy-triton", exact(), "ramp", RAMP | CANARIES | {"api": "triton"}, HEALTHY),
    Case("healthy-soak", paced(), "soak", SOAK, HEALTHY),
    Case("habit-loops", exact("loops"), "ramp", RAMP | CANARIES, HEALTHY),
    Case("habit-rambles", exact("rambles"), "ramp", RAMP | CANARIES, HEALTHY),
    Case("habit-mute", exact("mute"), "ramp", RAMP | CANARIES, HEALTHY),
    Case("habit-ties", paced("ties"), "ramp", RAMP | CANARIES, HEALTHY),
    Case("habit-unrepeatable", exact("unrepeatable"), "ramp", RAMP | CANARIES, HEALTHY),
    Case("habit-no-logprobs", exact("no-logprobs"), "ramp", RAMP | CANARIES | asking(LOGPROBS), HEALTHY),
    Case("habit-ignores-n", exact("ignores-n"), "ramp", RAMP | asking(CHOICES), HEALTHY),
    Case("habit-ignores-schema", exact("ignores-schema"), "ramp", RAMP | asking(SCHEMA), HEALTHY),
    Case("habit-pings", exact("pings"), "ramp", RAMP, HEALTHY),
    Case("habit-thinks", exact("thinks"), "ramp", RAMP | CANARIES | asking(SCHEMA), HEALTHY),
    Case("habits-thinking-ties", paced("ties thinks"), "soak", SOAK, HEALTHY),
    Case("habits-blind-ties", paced("ties no-logprobs"), "soak", SOAK, HEALTHY),
    Case("habits-always-sampling", exact("rambles unrepeatable"), "ramp", RAMP | CANARIES, HEALTHY),
    Case("habits-greedy", paced("loops ties"), "run", RUN | CANARIES | asking(GREEDY), HEALTHY),
    Case("habits-completions", exact(MODEL_HABITS), "run", RUN | CANARIES | {"api": "completions"}, HEALTHY),
    Case("habits-soak", paced(MODEL_HABITS), "soak", SOAK, HEALTHY),
    Case("habits-all", exact(EVERY_HABIT), "ramp", RAMP | CANARIES | asking(SCHEMA, CHOICES, LOGPROBS), HEALTHY),
]
CASES = [*_LIMITS, *_OTHER_CAUSES, *_WRONG_ANSWERS, *_FAULTS_AMONG_HABITS, *_HEALTHY]
