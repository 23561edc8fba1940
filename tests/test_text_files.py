"""Bytes into text, and the text in a message."""

import bz2
import gzip
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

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
        ("cp1252", "It\u2019s 25 °C at the café"),
        ("cp1252", "Où est la bibliothèque ?"),
        ("cp1252", "Perché il cielo è blu?"),
        ("cp1252", "naïve résumé"),
        ("cp1250", "Dlaczego niebo jest błękitne?"),
        ("cp1251", "Почему небо голубое?"),
        ("utf-8", "é"),
        ("utf-8-sig", "Größe"),
        ("utf-16", "天空为什么是蓝色的"),
        ("utf-16-le", "Why?\n"),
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


def test_a_stray_byte_does_not_turn_utf_8_into_another_encoding():
    with pytest.raises(UsageError, match=r"not valid utf-8 throughout.*caf\\xe9"):
        read("你好\nGrüße\n".encode() * 200 + "café\n".encode("cp1252"))


def test_a_late_byte_of_another_encoding_is_shown():
    with pytest.raises(UsageError, match=r"not valid utf-8 throughout.*caf\\xe9"):
        read((ENGLISH * 40_000 + "café au lait\n").encode("cp1252"))


@pytest.mark.parametrize(
    "before",
    ['<meta charset="windows-1252">\n', ENGLISH * 40_000, "word " * 90_000],
    ids=["declared", "late", "long line"],
)
def test_utf_8_is_read_whatever_comes_before(before):
    assert read(f"{before}café".encode()) == f"{before}café"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"])))
def test_valid_utf_8_is_never_misread(text):
    assert read(f"a {text}".encode()) == f"a {text}"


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
