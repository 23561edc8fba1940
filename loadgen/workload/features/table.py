"""Every feature."""

from loadgen.workload.features import bases, clients, content, lengths, reuse, routing, sampling

# They are laid in this order. The route decides how fields are spelt, and an edge is fitted to all that came before.
FEATURES = (
    routing.APIS,
    routing.MODELS,
    sampling.SAMPLING,
    sampling.PENALTIES,
    sampling.SEED,
    sampling.LOGIT_BIAS,
    sampling.CHOICES,
    sampling.LOGPROBS,
    sampling.STOP,
    content.SCHEMA,
    content.TOOLS,
    content.IMAGES,
    content.NON_ASCII,
    reuse.SHARED_PREFIX,
    reuse.SAME_PROMPT,
    reuse.MULTI_TURN,
    clients.CANCEL,
    clients.SLOW_READER,
    clients.UNSTREAMED,
    clients.BURST,
    lengths.FORCED_LENGTH,
    lengths.ONE_TOKEN,
    lengths.LONG_ANSWER,
    lengths.LONG_PROMPT,
    lengths.BLOCK_EDGE,
    lengths.WINDOW_EDGE,
)
NAMES = tuple(feature.name for feature in FEATURES)
BY_NAME = {feature.name: feature for feature in (bases.WORKLOAD, *FEATURES, bases.CANARY)}
