"""Profiles, and the requests that they make."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path
from statistics import quantiles

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from loadgen import UsageError
from loadgen.model.endpoint import Calibration
from loadgen.model.request import BLOCK
from loadgen.workload import prompts
from loadgen.workload.profile import Profile, json_schema
from loadgen.workload.profile_file import builtin_profiles, load_profile, profile_from
from loadgen.workload.synthetic import Synthetic
from tests.support import ROOT, cli

PROFILE = """\
description: Everything at once
context_window: 8192
requests:
  - name: long
    input_tokens: 6000..7168
    output_tokens: 4096
  - name: short
    weight: 3
    input_tokens: {median: 300, p99: 2048}
    output_tokens: 10%..20%
    params: {temperature: 0.00001}
    vary: {top_p: [0.9, 1.0, null]}
    shared_prefix: {tokens: 128, pool: 8}
    cancel: {share: 0.1, after_tokens: 0..50}
    turns: 1..4
"""


def read(content):
    Path("p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_profile("p.yaml")


def sample(profile, count, seed=0, first=BLOCK, **calibration):
    return list(islice(Synthetic(profile, seed, Calibration(**calibration)).requests(first), count))


def words(request):
    return request.messages[0]["content"].split()


@pytest.mark.parametrize(
    "content",
    [
        PROFILE.encode("utf-8-sig"),
        PROFILE.encode("utf-16"),
        PROFILE.encode("utf-16-le"),
        PROFILE.replace("\n", "\r\n"),
        PROFILE.replace("    ", "\t\t").replace("  - ", "\t- "),
        f"---\n{PROFILE}...\n",
        f"```yaml\n{PROFILE}```\n",
        PROFILE.replace("8192", "8k").replace("2048", "2K").replace("..7168", " - 7k"),
        PROFILE.replace("8192", "8,192").replace("2048", "2,048").replace("6000..7168", "6,000..7,168"),
        PROFILE.replace("0.00001", "1e-5").replace("share: 0.1", "share: 10%").replace("4096", "04096"),
        PROFILE.replace("4096", "4096\n    params:"),
    ],
    ids=range(11),
)
def test_a_profile_as_people_save_it_reads_like_a_clean_one(content):
    assert read(content) == read(PROFILE)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("output_tokens: 4096", "ouput_tokens: 4096", "line 6: unknown key ouput_tokens. Did you mean output_tokens?"),
        ("pool: 8", "pol: 8", "line 13: unknown key pol. Did you mean pool?"),
        ("weight: 3", "weight: 3\n    weight: 4", "line 9: the key weight appears twice"),
        ("weight: 3", "weight: -3", "line 8: weight"),
        ("6000..7168", "lots", "line 5: input_tokens: 'lots' is not a length; write 512, 100..900"),
        ("10%..20%", "10%..120%", "at most 100%"),
        ("p99: 2048", "p95: 2048", "median and p99"),
        ("name: short", "name: long", "two kinds are named 'long'"),
        ("    output_tokens: 4096\n", "", "line 4: output_tokens is missing"),
        ("  - name: long", "- name: long", "line 5"),
        (PROFILE, "", "not a profile"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, said):
    with pytest.raises(UsageError) as refusal:
        read(PROFILE.replace(old, new))
    assert said in str(refusal.value)


KIND = {"input_tokens": 64, "output_tokens": "1..8"}


def test_a_dict_reads_like_its_file_and_is_left_as_it_was():
    value = yaml.safe_load(PROFILE)
    assert profile_from(value) == read(PROFILE)
    assert value == yaml.safe_load(PROFILE)


def test_a_list_is_a_profiles_requests():
    assert profile_from([KIND | {"params": None}]) == profile_from({"requests": [KIND]})


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (
            [KIND, {"input_tokens": 64, "ouput_tokens": 8}],
            "profile, requests[1]: unknown key ouput_tokens. Did you mean output_tokens?",
        ),
        (
            [KIND | {"shared_prefix": {"tokens": 8, "pol": 2}}],
            "profile, requests[0].shared_prefix: unknown key pol. Did you mean pool?",
        ),
        ([KIND | {"input_tokens": 0}], "profile, requests[0]: input_tokens: must be at least 1."),
        ([{"input_tokens": 64}], "profile, requests[0]: output_tokens is missing."),
        ([KIND | {"weight": 0}], "profile: every weight is 0; give at least one kind a weight above 0."),
        ({}, "profile: requests is missing."),
        (7, "profile should be a dict with a `requests` list, or that list, not int."),
    ],
)
def test_a_mistake_in_a_value_is_named_with_its_place(value, said):
    with pytest.raises(UsageError) as refusal:
        profile_from(value)
    assert refusal.value.message == said


def test_weights_lengths_and_options_follow_the_profile():
    requests = sample(read(PROFILE), 2000, overhead=30)
    short = [request for request in requests if request.kind == "short"]
    assert 0.72 < len(short) / 2000 < 0.78
    assert all(len(words(r)) + 30 == r.input_tokens <= 8192 - r.output_tokens for r in requests)
    assert all(6000 <= r.input_tokens <= 7168 for r in requests if r.kind == "long")
    assert {r.params.get("top_p", "unset") for r in short} == {0.9, 1.0, "unset"}
    assert len({tuple(words(r)[:128]) for r in short}) == 8
    assert len({tuple(words(r)[:132]) for r in short}) == len(short)
    assert 0.07 < sum(r.hang_up_tokens is not None for r in short) / len(short) < 0.13
    assert set(Counter(len(r.follow_ups) for r in short)) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"), [("chat", (1020, 4142), (129, 601)), ("code", (1469, 7436), (13, 252))]
)
def test_chat_and_code_fit_the_azure_percentiles(name, inputs, outputs):
    requests = sample(load_profile(name), 4000, window=32768)
    for side, expected in (("input_tokens", inputs), ("output_tokens", outputs)):
        cuts = quantiles([getattr(request, side) for request in requests], n=100)
        assert (cuts[49], cuts[98]) == pytest.approx(expected, rel=0.15)


@given(st.integers(), st.integers(0, 10**6), st.integers(1, 500))
def test_a_request_is_a_function_of_its_seed_and_index(seed, position, block):
    profile = Profile.model_validate({"requests": [{"input_tokens": "10..99", "output_tokens": "1..99"}]})
    one, again, later = (sample(profile, 1, seed, n * BLOCK + position)[0] for n in (block, block, block + 1))
    assert one == again
    assert (one.input_tokens, one.output_tokens) == (later.input_tokens, later.output_tokens)
    assert words(one)[:4] != words(later)[:4] != words(sample(profile, 1, seed + 1, later.index)[0])[:4]


@given(st.integers(1, 400))
def test_a_prompt_has_exactly_its_words(count):
    assert len(prompts.prompt(1, 2, count).split()) == len(prompts.filler(count, "key").split()) == count
    assert prompts.filler(500, "key").startswith(prompts.filler(count, "key"))


def test_only_a_whole_marker_of_this_run_is_one():
    mark = " ".join(prompts.marker(1, 5))
    assert list(prompts.markers_in(1, f'Sure! "{mark.title()}." ticket')) == [mark]
    assert not list(prompts.markers_in(2, mark))
    assert not list(prompts.markers_in(1, f"{prompts.filler(5000, 1)} ticket {prompts.filler(9, 2)}"))


@pytest.mark.parametrize("name", builtin_profiles())
def test_built_in_profiles_say_what_they_look_for_fit_a_window_and_match_the_schema(name):
    profile = load_profile(name)
    assert "Looks for" in profile.description
    jsonschema.validate(yaml.safe_load(builtin_profiles()[name].read_text()), json_schema())
    for window in (2048, 131072):
        Synthetic(profile, 0, Calibration(window=window)).check_fit()
        assert all(r.input_tokens + r.output_tokens <= window for r in sample(profile, 30, window=window, overhead=30))


def test_the_schema_file_is_current_and_catches_a_typo():
    assert json.loads((ROOT / "profiles/schema.json").read_text()) == json.loads(cli("profiles", "--schema").stdout)
    jsonschema.validate(yaml.safe_load(PROFILE), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(PROFILE.replace("weight", "wieght")), json_schema())


def test_the_list_and_the_preview():
    assert all(name in cli("profiles").stdout for name in ("mixed-length", "structured-output"))
    Path("mine.txt").write_text(PROFILE)
    preview = cli("profiles", "mine.txt").stdout
    assert "short (75%): input median 300, p99 2048" in preview
    assert "█" in preview


def test_a_comma_in_a_number_does_not_end_it_inside_braces():
    flow = "requests: [{input_tokens: 8,192, output_tokens: 1,000..2,000,weight: 0,5, cancel: {after_tokens: 1,024}}]"
    kind = {"input_tokens": 8192, "output_tokens": "1000..2000", "weight": 0.5, "cancel": {"after_tokens": 1024}}
    assert read(flow) == profile_from([kind])


def test_text_that_looks_like_a_grouped_number_stays_as_written():
    profile = read("requests: [{input_tokens: 9, output_tokens: 9, params: {stop: 'tokens: 1,000'}}]")
    assert profile.requests[0].params == {"stop": "tokens: 1,000"}


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ("requests: [{input_tokens: 8, 192, output_tokens: 10}]", "192"),
        ("requests: [{input_tokens: 8, output_tokens: 10, turn: }]", "turn"),
        ("window:\nrequests: [{input_tokens: 8, output_tokens: 10}]", "window"),
    ],
)
def test_an_unknown_key_with_no_value_is_refused(content, key):
    with pytest.raises(UsageError, match=f"line 1: unknown key {key}"):
        read(content)
