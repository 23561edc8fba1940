"""Which names announce a secret, and which values are known to hold none."""

import os
import re

_SECRET_NAME = re.compile(
    r"(.*_)?((api|access|secret|private|auth|hf)?(key|token)|apikeys|api_keys|secrets?|\w*passw(or)?d|pass(phrase)?|pwd?"
    r"|auth(orization)?|sig(nature)?|credentials?|jwt|bearer|cookies?|session(_?id)?|pin|otp)"
)
# A key or a token in another sense: of a route or a cache, or in a vocabulary.
_OTHER_SENSE = re.compile(
    r"(.*_)?(routing|route|cache|idempotency|partition|shard|affinity|model)_key"
    r"|(.*_)?(max|min|num|per|one|eos|bos|pad|stop)_token"
)
_HARMLESS_ENDINGS = """
    model models name alias tokenizer revision adapter adapters modules lora repo repository hf m
    host address addr port device devices gpus backend engine runtime platform network image ipc
    dtype type format mode policy method strategy level parser template quantization task role algorithm
    version v deployment region fault env_file file dir path log config home store
"""
_HARMLESS_NAME = re.compile(rf"(?!.*user)(.*_)?({'|'.join(_HARMLESS_ENDINGS.split())}|model_id|cache_type_[kv])")
_COMMON_WORDS = """
    true false yes no on off none null auto all default host localhost cpu gpu cuda debug info warning error
    f16 f32 bf16 fp8 fp16 fp32 int4 int8 q4_0 q8_0 half float16 bfloat16
    term int hup kill exit get post put delete
"""
_COMMON = frozenset(_COMMON_WORDS.split())

# Up to eight digits, with a unit; and lists, ranges and addresses of such.
_NUMBER = re.compile(r"-?\d{1,8}([.,:x/-]\d{1,8}){0,15}(e-?\d{1,2})?([kmgt]i?b?|m?s|h|%)?", re.I)
_REFERENCE = re.compile(r"\$([A-Z_][A-Z_0-9]*|\{\w+\}|[\d@*$!?]|\(cat [\w~./-]+\))?")
_PATH = re.compile(r"(~|\.{1,2}|\$\w+|\$\{\w+\}|/[a-z_.-]+|/Users)/[\w.,:~*/-]*|/[a-z]*|\.{1,2}")
_FILE = re.compile(r".+\.(py|sh|js|gguf|bin|safetensors|onnx|pt|ya?ml|json|toml|jinja|conf|txt|log|pid|pem|crt)")
_SEPARATORS = re.compile(r"[-_./:=@,]")
# As in Llama, SmolLM2, Q4, 8x7B or TheBloke. A random key changes between letters and digits more often.
_NAME_PART = re.compile(r"[A-Z]{0,5}[a-z]{0,20}([A-Z][a-z]{2,12}){0,3}[A-Z]{0,4}(\d{1,5}[A-Za-z]{0,2}){0,2}|\d{1,8}")
_KEY_PREFIX = re.compile(r"(sk|pk|hf|gh[pousr]|xox.|nvapi|glpat)[-_]")


def _plain(name: str) -> str:
    """`--api-key`, `apiKey` and `API_KEY` are one name."""
    return re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-")).lower()


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(_plain(name))) and not _OTHER_SENSE.fullmatch(_plain(name))


def is_reference(value: str) -> bool:
    """Such as $HF_TOKEN, which says only where a secret is."""
    return bool(_REFERENCE.fullmatch(value))


def is_name(text: str) -> bool:
    """Made of words and small numbers, as people name things."""
    return not _KEY_PREFIX.match(text) and all(_NAME_PART.fullmatch(part) for part in _SEPARATORS.split(text))


def is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value)) or os.path.exists(value)


def is_harmless(name: str, value: str) -> bool:
    """By its own shape, or because it is a name and stands where names do."""
    if not value or value.lower() in _COMMON or _NUMBER.fullmatch(value) or is_reference(value) or is_path(value):
        return True
    has_login = re.search(":.*@", value)
    if has_login or any(map(names_a_secret, re.findall(r"([\w-]+)[=:+]", value))):
        return False
    if _HARMLESS_NAME.fullmatch(_plain(name)):
        return all(map(is_name, value.split("+")))  # elsewhere a plus is more likely part of a key in base64
    return is_name(value) and bool("/" in value or _FILE.fullmatch(value))
