"""Bytes into text, and the text in a message."""

import bz2
import gzip
from pathlib import Path

import pytest

from loadgen import UsageError
from loadgen.protocols.messages import flatten
from loadgen.workload.textfile import read_text

ENGLISH = "Say something about the weather.\n"


def read(content):
    Path("file").write_bytes(content)
    return read_text(Path("file"), 1 << 24)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "天空为什么是蓝色的"),
        ("big5", "請介紹一下台北的歷史"),
        ("shift_jis", "東京の天気を教えてください。"),
        ("euc_kr", "하늘은 왜 파란가요?"),
        ("cp1250", "Dlaczego niebo jest błękitne?"),
        ("cp1251", "Почему небо голубое?"),
        ("cp1252", "Où est la bibliothèque ?"),
        ("cp1252", "Perché il cielo è blu?"),
        ("cp1252", "naïve résumé"),
        ("utf-16-be", "Größe der Straße"),
        ("utf-32", "Größe"),
    ],
)
def test_common_encodings_alone_and_late_in_a_file(encoding, text):
    assert read(text.encode(encoding)) == text
    late = ENGLISH * 7000 + text
    assert read(gzip.compress(late.encode(encoding), 1)) == late


@pytest.mark.parametrize("text", ["\x1b[1mbold\x1b[0m", "%PDF- opens which files?", "old\n\x1a", "padded\n\0\0\0"])
def test_text_that_looks_binary(text):
    assert read(text.encode()) == text


@pytest.mark.parametrize("before", ["你好\nGrüße\n", ENGLISH * 40_000], ids=["among utf-8", "past the head"])
def test_a_stray_byte_costs_nothing(before):
    assert read(before.encode() + "café".encode("cp1252")) == before + "café"


def test_what_is_not_text_is_named():
    with pytest.raises(UsageError, match=r"not a text file.*bzip2"):
        read(bz2.compress(ENGLISH.encode()))


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": [{"type": "input_text", "text": "a"}, {"type": "output_text", "text": "b"}]}, "a b"),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:,x"}}, {"type": "text", "text": "a"}]}, "a"),
        ({"content": [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]}, ""),
        ({"content": [{"type": "document", "source": {"type": "text", "data": "a"}}]}, "a"),
        ({"content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"text": "a"}]}]}, "a"),
        ({"content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": "é"}}]}, 'f {"x": "é"}'),
        ({"content": None, "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}, "f {}"),
        ({"type": "function_call_output", "call_id": "1", "output": "a"}, "a"),
        ({"content": [{"type": "thinking", "thinking": "a", "signature": "x"}, {"refusal": "b"}]}, "a b"),
    ],
)
def test_the_text_in_any_part_counts(message, text):
    assert flatten([{"role": "user", **message}]) == text
