"""A hunt's requests before they have words. The same recipe can be sent again with a prompt that no cache has seen."""

from collections.abc import Iterator

from msgspec import Struct, field


class FeatureValue(Struct, frozen=True, order=True):
    """What a feature does to one request."""

    feature: str
    variant: str = field(name="way")  # one of the feature's ways, such as top_k among those of sampling
    value: str = "null"  # as JSON


class RequestSpec(Struct, kw_only=True, frozen=True, omit_defaults=True):
    prompt: int  # tokens
    answer: int
    feature_values: tuple[FeatureValue, ...] = field(default=(), name="touches")
    at: float = 0.0  # seconds into its wave
    brief: bool = False  # it asks for one word, so a high limit on the answer costs no time
    plain: bool = False  # its prompt is one word over and over, which is short to write down


Wave = tuple[RequestSpec, ...]  # sent together, once the wave before it has ended


class Plan(Struct, frozen=True):
    """An episode, or a smaller case that is tried in its place."""

    waves: tuple[Wave, ...]
    times: int = 1  # all of it over again, with new prompts

    @property
    def specs(self) -> Iterator[RequestSpec]:
        return (spec for wave in self.waves for spec in wave)

    @property
    def size(self) -> int:
        return self.times * sum(map(len, self.waves))

    @property
    def width(self) -> int:
        return max(map(len, self.waves), default=0)


class Condition(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """What some of a failure's requests could not do without."""

    count: int = 1
    variants: tuple[tuple[str, str], ...] = field(
        default=(), name="ways"
    )  # each a feature and its way. An empty way is any.
    prompt: int = 0  # at least
    longest_prompt: int | None = None
    answer: int = 0  # at least


class AvoidRule(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """The smallest combination that shows a failure. Later episodes are steered round it."""

    conditions: tuple[Condition, ...] = field(name="needs")
    together: bool = True  # in one wave. Otherwise they add up from the server's start.
    tokens: int = 0  # a budget on the tokens in one wave, however they are spread
