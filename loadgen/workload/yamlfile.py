"""Read YAML as people write and paste it, and find the line on which a value stands."""

import re
import textwrap
from itertools import islice
from typing import Any

import yaml

from loadgen.errors import UsageError

Place = tuple[int | str, ...]  # the keys and indexes that lead to a value

_MERGE_KEY = "<<"
_TEXT = "tag:yaml.org,2002:str"
# These limits count every alias written out, since a few lines of aliases can stand for gigabytes.
_MOST_VALUES = 500_000
_MOST_CHARACTERS = 16 << 20
_DEBRIS = re.compile(r"(?m)^```\w*[ \t]*$|[\u200b\x1a\0]")
_INDENT = re.compile(r"(?m)^[ \t\u00a0]+")
_TRAILING_SPACE = re.compile(r"(?m)[ \t]+$")
_ODD_SPACE_AFTER_KEY = re.compile(r"(?m)^( *(?:- )?\w+:)[\t\u00a0]+")


def _check_size(root: yaml.Node) -> None:
    """Raise _TooLarge beyond the limits. Counting stops there, so it also ends for an alias that holds itself."""
    waiting = [root]
    values = characters = 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            inner = []
        elif isinstance(node, yaml.MappingNode):
            inner = [part for pair in node.value for part in pair]
        else:
            inner = node.value
        values += len(inner)
        waiting += inner
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise _TooLarge


def _continues_number(value: yaml.Node, key: yaml.Node) -> bool:
    """Return True if only a comma stands between a value that ends in a digit and a key that begins with one."""
    if not isinstance(value, yaml.ScalarNode) or not isinstance(key, yaml.ScalarNode):
        return False
    return value.end_mark.index + 1 == key.start_mark.index and value.value[-1:].isdigit() and key.value[:1].isdigit()


class _TooLarge(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Reads YAML without the surprises that would silently change a number or lose a key."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keep a number such as 8,192 whole. Inside braces, YAML reads it as 8 and a key 192 with no value."""
        node = super().compose_mapping_node(anchor)
        pairs: list[tuple[yaml.Node, yaml.Node]] = []
        for key, value in node.value:
            if pairs and value.value == "" and _continues_number(pairs[-1][1], key):
                name, start = pairs.pop()
                whole = yaml.ScalarNode(_TEXT, f"{start.value},{key.value}", start.start_mark, key.end_mark)
                pairs.append((name, whole))
            else:
                pairs.append((key, value))
        node.value = pairs
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a key that appears twice, where PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            if name in seen and name != _MERGE_KEY:
                raise yaml.MarkedYAMLError(problem=f"the key {name} appears twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: Any) -> int:
        if node.value.isdigit():
            return int(node.value)
        return self.construct_yaml_int(node)


# YAML 1.1 reads 1e-5 as text, 0512 as octal and 2024-01-01 as a date. People mean none of those.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def tidy(text: str) -> str:
    """Undo what editors and chat windows do to YAML. Every line keeps its number."""
    text = _DEBRIS.sub("", text)
    text = _INDENT.sub(_as_spaces, text)
    text = _TRAILING_SPACE.sub("", text)
    text = _ODD_SPACE_AFTER_KEY.sub(r"\1 ", text)
    return textwrap.dedent(text)


def _as_spaces(indent: re.Match[str]) -> str:
    return indent[0].replace("\t", "  ").replace("\u00a0", " ")


def read_documents(text: str, name: str) -> list[Any]:
    """Return the first two documents that are not empty, which is enough to tell whether there is just one."""
    try:
        documents = (document for document in yaml.load_all(text, _Loader) if document is not None)
        return list(islice(documents, 2))
    except _TooLarge:
        limits = f"{_MOST_VALUES:,} values and {_MOST_CHARACTERS >> 20} MB"
        raise UsageError(f"{name} is too large with its aliases written out.", f"The limits are {limits}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        hint = "A profile is YAML. Check the indentation, and quote text that holds ': ' or starts with a sign."
        raise UsageError(_syntax_message(error, name), hint) from None


def _syntax_message(error: Exception, name: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError):
        return f"{name}: {error}."
    problem = error.problem or error
    if error.problem_mark is None:
        return f"{name}: {problem}."
    return f"{name}, line {error.problem_mark.line + 1}: {problem}."


def line_of(text: str, place: Place) -> int:
    """Return the line of a place in the first mapping. For a missing key, it is the line of what should hold it."""
    documents = yaml.compose_all(text, _Loader)
    node: yaml.Node = next(root for root in documents if isinstance(root, yaml.MappingNode))
    line = node.start_mark.line
    for step in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == step:
                    node = value
                    line = key.start_mark.line
    return line + 1
