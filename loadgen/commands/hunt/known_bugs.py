"""What a hunt knows. One bug is one entry, however many ways it shows, and two with the same outcome are two."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random
from typing import Literal

from msgspec.structs import replace

from loadgen.commands.hunt.avoidance import breaks_rule, is_broad, is_enough, looser, other_ways
from loadgen.commands.hunt.edits import variants_in
from loadgen.commands.hunt.failures import SHORT
from loadgen.model.hunt import StoredFinding
from loadgen.model.signature import ANSWER, FailureSignature
from loadgen.model.spec import AvoidRule, Plan
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.lengths import LONG_PROMPT, SHARED_PREFIX
from loadgen.workload.features.table import features_of

# A refusal is the server's right, and is only steered round. A mended one is known, and is not.
BugStatus = Literal["suspect", "finding", "known", "mended", "refusal"]

_MOST_INVESTIGATIONS = 5  # of one bug, each for another way in which it shows
_MOST_AVOID_RULES = 12  # of one bug
# The share of episodes that are let into a failure that the server survives, since others may lie behind it.
_UNSTEERED = 0.2
_UNSTEERED_IF_BROAD = 0.5
_ALIKE_IN_SIZE = 0.8
# A feature without which the check sees nothing, and which is so no part of the cause.
_LENSES = {SHORT: {"forced-length"}, "schema": {"schema", "tools"}}
# Other ways to have a long opening in the cache.
_CACHE_HITS = {"same-prompt", "multi-turn"}
# One change to an answer's text can fail these checks too, depending on what was asked.
_FOLLOWING = ("drift", "schema", SHORT)
_CHANGES_TEXT = ("garbage", "empty", SHORT, "corrupted", "truncated")


@dataclass(eq=False)
class Bug:
    stored_finding: StoredFinding
    status: BugStatus
    number: int = 0  # among those of its standing, once it has been written down
    seen: int = 1
    investigations: int = 1

    @property
    def is_harmless(self) -> bool:
        """Meeting it costs neither a restart nor a wait."""
        symptom = self.stored_finding.symptom
        return not symptom.lasting and symptom.family != "hang"

    @property
    def is_broad(self) -> bool:
        return any(map(is_broad, self.stored_finding.avoid_rules))

    def looks_like(self, symptom: FailureSignature) -> bool:
        return any(symptom.matches(own) for own in (self.stored_finding.symptom, *self.stored_finding.aliases))

    def is_named_by(self, symptom: FailureSignature) -> bool:
        """A refusal's words prove nothing: the mixed-batch bug borrows them."""
        own = (self.stored_finding.symptom, *self.stored_finding.aliases)
        named = any(each.is_specific and symptom.is_specific and symptom.matches(each) for each in own)
        return named and self.status != "refusal"


class KnownBugs:
    def __init__(self, scope: Scope, bugs: list[Bug]) -> None:
        self.bugs = bugs
        self._scope = scope

    def of(self, *standings: BugStatus) -> list[Bug]:
        return [bug for bug in self.bugs if bug.status in standings]

    @property
    def avoid_rules(self) -> list[AvoidRule]:
        return [avoid_rule for bug in self._steered() for avoid_rule in bug.stored_finding.avoid_rules]

    def avoid_rules_for_episode(self, rng: Random) -> list[AvoidRule]:
        avoid_rules: list[AvoidRule] = []
        for bug in self._steered():
            share = _UNSTEERED_IF_BROAD if bug.is_broad else _UNSTEERED
            if not bug.is_harmless or bug.status == "refusal" or rng.random() > share:
                avoid_rules += bug.stored_finding.avoid_rules
        return avoid_rules

    def met_by(self, plan: Plan) -> list[Bug]:
        """Those that it is bound to show."""
        return [bug for bug in self._steered() if self._holds(plan, bug.stored_finding.avoid_rules)]

    def may_hang(self, plan: Plan) -> bool:
        """It has another way of what adds up to a known hang."""
        hangs = [bug for bug in self._steered() if bug.stored_finding.symptom.family == "hang"]
        return any(other_ways(bug.stored_finding.avoid_rules, plan) for bug in hangs)

    def suspect_like(self, symptom: FailureSignature) -> Bug | None:
        return next((bug for bug in self.of("suspect") if bug.looks_like(symptom)), None)

    def recurrence(self, symptom: FailureSignature, plan: Plan, wear: int, has_time: bool) -> Bug | None:
        """The bug that this sighting is, where it takes no investigation to tell, or another would not help."""
        for bug in self.met_by(plan):
            if bug.looks_like(symptom):
                return bug
        for bug in self.of("finding", "known", "mended"):
            if bug.looks_like(symptom) and bug.status != "mended" and self._bar_other_ways(bug, plan):
                return bug
            if bug.is_named_by(symptom):
                enough = bug.investigations >= _MOST_INVESTIGATIONS or (bug.is_harmless and not has_time)
                if self._loosen(bug, plan) or enough or self._is_due(bug, wear):
                    return bug
            elif bug.looks_like(symptom) and bug.status != "mended" and self._is_due(bug, wear):
                return bug
        return None

    def may_follow(self, symptom: FailureSignature, plan: Plan, beside: Iterable[FailureSignature]) -> bool:
        """Whether a known bug in this plan could be its cause. If it is not, it will show again without that."""
        met = [bug for bug in self.met_by(plan) if not (symptom.lasting and bug.is_harmless)]
        if not symptom.is_specific:
            return bool(met)
        alike = [other for other in beside if other.family == symptom.family]
        return any(bug.looks_like(other) and not bug.is_broad for bug in met for other in alike)

    def named_by(self, symptom: FailureSignature) -> Bug | None:
        return next((bug for bug in self.of("finding", "known", "mended") if bug.is_named_by(symptom)), None)

    def twin_of(self, stored_finding: StoredFinding) -> Bug | None:
        """The bug that a shrunk failure turns out to be."""
        bugs = self.of("finding", "known", "mended")
        return self.named_by(stored_finding.symptom) or next(
            (bug for bug in bugs if self._is_same(bug, stored_finding)), None
        )

    def merge(self, bug: Bug, stored_finding: StoredFinding) -> None:
        own = bug.stored_finding
        aliases = own.aliases if bug.looks_like(stored_finding.symptom) else (*own.aliases, stored_finding.symptom)
        avoid_rules = tuple(dict.fromkeys((*own.avoid_rules, *stored_finding.avoid_rules)))[-_MOST_AVOID_RULES:]
        bug.stored_finding = replace(own, aliases=aliases, avoid_rules=avoid_rules)
        bug.investigations += 1
        if bug.investigations > 2:  # it has more ways than are worth finding one by one
            self._loosen(bug, stored_finding.plan)

    def _steered(self) -> list[Bug]:
        return self.of("finding", "known", "refusal")

    def _holds(self, plan: Plan, avoid_rules: tuple[AvoidRule, ...]) -> bool:
        return any(is_enough(plan, avoid_rule, self._scope) for avoid_rule in avoid_rules)

    @staticmethod
    def _is_due(bug: Bug, wear: int) -> bool:
        """One that cannot be steered round comes with the work done. Much sooner, it may be another."""
        given_up = _is_history(bug.stored_finding) and bug.investigations >= _MOST_INVESTIGATIONS
        return (given_up or not bug.stored_finding.avoid_rules) and 2 * wear >= bug.stored_finding.plan.size

    @staticmethod
    def _bar_other_ways(bug: Bug, plan: Plan) -> bool:
        """Whether there were any. If this sighting was another bug's, that will show again without them."""
        others = other_ways(bug.stored_finding.avoid_rules, plan)
        bug.stored_finding = replace(bug.stored_finding, avoid_rules=(*bug.stored_finding.avoid_rules, *others))
        return bool(others)

    def _loosen(self, bug: Bug, plan: Plan) -> bool:
        """Whether a hazard a little wider would have kept this plan out. If so, it is the bug's from now on."""
        avoid_rules = bug.stored_finding.avoid_rules
        for any_way in (False, True):
            for avoid_rule in avoid_rules:
                wider = looser(avoid_rule, any_way)
                explains = not avoid_rule.together or breaks_rule(
                    plan, wider, self._scope
                )  # wear comes of earlier plans
                if explains and wider not in avoid_rules and len(avoid_rules) < _MOST_AVOID_RULES:
                    bug.stored_finding = replace(bug.stored_finding, avoid_rules=(*avoid_rules, wider))
                    return True
        return False

    def _is_same(self, bug: Bug, stored_finding: StoredFinding) -> bool:
        """Where words do not tell, the cause does."""
        if (bug.stored_finding.plan.size == 1) != (stored_finding.plan.size == 1):
            return False
        if bug.looks_like(stored_finding.symptom):
            return self._has_same_cause(bug.stored_finding, stored_finding)
        return self._is_another_face(bug.stored_finding, stored_finding)

    def _has_same_cause(self, own: StoredFinding, stored_finding: StoredFinding) -> bool:
        """Of two failures that look alike."""
        mine = self._cause(own)
        theirs = self._cause(stored_finding)
        if not (mine or theirs):
            return _is_history(own) == _is_history(stored_finding)
        if own.symptom.is_specific != stored_finding.symptom.is_specific and variants_in(own.plan) != variants_in(
            stored_finding.plan
        ):
            return False  # a log may be missing, but not only for one way of a feature
        if theirs < mine and self._holds(own.plan, stored_finding.avoid_rules):  # luck had left a feature in the first
            return True
        if own.minimal and stored_finding.minimal:
            return mine == theirs
        plain_wear = _is_history(own) and _is_history(stored_finding) and not (mine and theirs)
        return plain_wear or bool(mine & theirs)

    def _is_another_face(self, own: StoredFinding, stored_finding: StoredFinding) -> bool:
        """Of two that look different."""
        cause = self._cause(own)
        fewer, more = sorted((own.plan.size, stored_finding.plan.size))
        if cause != self._cause(stored_finding) or not (cause or fewer >= _ALIKE_IN_SIZE * more):
            return False
        wider = tuple(looser(avoid_rule, any_way=False) for avoid_rule in stored_finding.avoid_rules)
        same_trigger = self._holds(stored_finding.plan, own.avoid_rules) and self._holds(own.plan, wider)
        return (
            same_trigger
            or _one_follows(own.symptom, stored_finding.symptom)
            or _one_follows(stored_finding.symptom, own.symptom)
        )

    def _cause(self, stored_finding: StoredFinding) -> set[str]:
        features = set().union(*(features_of(spec, self._scope) for spec in stored_finding.plan.specs))
        if _is_history(stored_finding):
            features -= {LONG_PROMPT.name}  # more of shorter ones add up to the same
            features -= _CACHE_HITS if SHARED_PREFIX.name in features else set()
        return features - _LENSES.get(_check_of(stored_finding.symptom), set())


def _is_history(stored_finding: StoredFinding) -> bool:
    return not any(avoid_rule.together for avoid_rule in stored_finding.avoid_rules)


def _check_of(symptom: FailureSignature) -> str:
    return symptom.words.partition("/")[0] if symptom.family == ANSWER else symptom.family


def _one_follows(cause: FailureSignature, effect: FailureSignature) -> bool:
    if cause.lasting != effect.lasting:
        return False
    forms_of_one = cause.family == ANSWER and _check_of(cause) == _check_of(effect)
    return forms_of_one or (_check_of(cause) in _CHANGES_TEXT and _check_of(effect) in _FOLLOWING)
