"""How long the server should take. It sizes episodes, and tells a hang from hard work."""

from collections.abc import Iterable, Sequence

from loadgen.model.recipe import Plan, Wave
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.search.hunt.grounds import Answers, Patience
from loadgen.workload.features.feature import Draft, Scope
from loadgen.workload.features.recipes import draft_of

QUICKEST_S = 1.0  # a shorter silence is not even worth a suspicion
# Work may take this many times as long as expected before a silence counts. A prefill's time is the better known.
_PREFILL_TIMES = 4
_DECODE_TIMES = 10
_QUICK_SHARE = 0.3  # of that allowance, where a hang is known and only sought again
_SILENCE_TIMES = 2  # the longest that ended well
_TOTAL_TIMES = 10
_FIRST_WEIGHT = 3.0  # of what the first wave shows, against the guess
_LEARNING = 0.2  # the weight of the newest wave, once there have been a few
_LEAST_CROWDING = 0.01
_BRIEF_TOKENS = 4


class Pace:
    def __init__(self, scope: Scope) -> None:
        calibration = scope.endpoint.calibration
        self._scope = scope
        self._first_s = calibration.idle_ttft_s
        self._token_s = calibration.idle_tpot_s
        self._prompt_token_s = calibration.idle_ttft_s / scope.small.prompt  # at worst, until it has been measured
        self._context_s = 0.0  # what each token of context adds to the time of every later one
        self.ends_briefly = False  # asked for one word, the model gives no more
        self._crowding = 1.0  # the share of its own time that each further request adds to a wave. 1 is a queue.
        self._weight = _FIRST_WEIGHT
        self._longest_silence_s = 0.0

    def alone_s(self, draft: Draft) -> float:
        tokens = draft.answer
        if draft.brief and self.ends_briefly:
            tokens = _BRIEF_TOKENS
        elif draft.hang_up_tokens is not None or draft.hang_up_s is not None:
            tokens = min(tokens, self._scope.long_answer)
        return self._first_s + draft.inputs * draft.prompt * self._prompt_token_s + self._decode_s(draft.prompt, tokens)

    def wave_s(self, wave: Wave) -> float:
        drafts = [draft_of(recipe, self._scope) for recipe in wave]
        waiting_s = max(draft.at + (draft.read_pause_s or 0) for draft in drafts)
        return waiting_s + self._together_s(map(self.alone_s, drafts))

    def plan_s(self, plan: Plan) -> float:
        return plan.times * sum(map(self.wave_s, plan.waves))

    def learn_alone(self, record: Record) -> None:
        """From ever longer prompts on the idle server."""
        prompt = record.asked_input_tokens
        decode_s = self._token_s * (record.output_tokens or 0)
        waited_s = record.ttft_ms / 1000 if record.ttft_ms else (record.latency_ms or 0) / 1000 - decode_s
        self._prompt_token_s = max(0.0, waited_s - self._first_s / 2) / prompt
        if record.tpot_ms and prompt >= self._scope.long_prompt:
            self._context_s = max(0.0, record.tpot_ms / 1000 - self._token_s) / prompt

    def learn(self, wave: Wave, answers: Answers) -> None:
        """From a wave that ended well."""
        drafts = [draft_of(recipe, self._scope) for recipe in wave]
        times = [self.alone_s(draft) for draft in drafts]
        unexplained_s = answers.longest_silence_s - self.silent_work_s([heard.request for heard in answers.heard])
        self._longest_silence_s = max(self._longest_silence_s, unexplained_s)
        others_s = sum(times) - max(times)
        if others_s > max(times):
            crowding = (answers.seconds - max(times) - max(draft.at for draft in drafts)) / others_s
            self._weight = max(_LEARNING, self._weight / (1 + self._weight))
            self._crowding += self._weight * (max(_LEAST_CROWDING, crowding) - self._crowding)

    def patience(self, wave: Wave, hang_s: float, quick: bool) -> Patience:
        """`hang_s`: the silence that is a hang on a server with nothing to do."""

        def silence_s(waiting: Sequence[Request]) -> float:
            return self.wait_s(self.silent_work_s(waiting), hang_s, quick)

        return Patience(silence_s, hang_s + _TOTAL_TIMES * self.wave_s(wave))

    def backlog_s(self, abandoned: Sequence[Request]) -> float:
        """Some servers finish work that was hung up on, and a probe waits behind it."""
        return self._work_s(abandoned, decoded=abandoned)

    def wait_s(self, work_s: float, hang_s: float, quick: bool) -> float:
        if quick:
            return min(hang_s, QUICKEST_S + _SILENCE_TIMES * self._longest_silence_s) + _QUICK_SHARE * work_s
        return max(hang_s, _SILENCE_TIMES * self._longest_silence_s) + work_s

    def silent_work_s(self, waiting: Sequence[Request]) -> float:
        pause_s = max((request.read_pause_s or 0 for request in waiting), default=0)
        return pause_s + self._work_s(waiting, decoded=[request for request in waiting if not request.stream])

    def _work_s(self, prefilled: Sequence[Request], decoded: Sequence[Request]) -> float:
        """Prefills never overlap for free, however well tokens do."""
        prefill_s = self._prompt_token_s * sum(request.input_tokens for request in prefilled)
        decode_s = self._together_s(self._decode_s(request.input_tokens, request.answer_tokens) for request in decoded)
        return _PREFILL_TIMES * prefill_s + _DECODE_TIMES * (self._first_s + decode_s)

    def _decode_s(self, prompt: int, tokens: int) -> float:
        return tokens * (self._token_s + self._context_s * (prompt + tokens / 2))

    def _together_s(self, alone_s: Iterable[float]) -> float:
        times = list(alone_s)
        longest_s = max(times, default=0.0)
        return longest_s + self._crowding * (sum(times) - longest_s)
