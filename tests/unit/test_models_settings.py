"""What an engine knows without sending anything: its options, identity, key and price."""

import subprocess
import sys

import pytest
from genai_prices.data_snapshot import get_snapshot

from lazybridge_worker.errors import UsageError
from lazybridge_worker.models.dialect import Tokens
from lazybridge_worker.models.engine import LLMEngine
from lazybridge_worker.models.prices import BELOW_ANY_TIER, Listed
from lazybridge_worker.models.providers import BY_NAME, COMPATIBLE, NO_KEY, VENDORS, find_address, parse_url

LOCAL = "http://127.0.0.1:8000/v1"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for vendor in VENDORS:
        for name in (vendor.url_setting, *vendor.key_settings):
            monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "options",
    [
        {"model": ""},
        {"model": "llama"},
        {"provider": "acme"},
        {"provider": "openai-compatible"},
        {"base_url": "localhost:8000"},
        {"base_url": "http://host:port"},
        {"system": ["a"]},
        {"temperature": "0.5"},
        {"temperature": float("nan")},
        {"thinking": "hard"},
        {"thinking": 100},
        {"max_tokens": 2000, "thinking": 2000},
        {"max_tokens": 0},
        {"max_turns": True},
        {"max_retries": -1},
        {"request_timeout": 0},
        {"price": 3},
        {"price": (1, -1)},
        {"rpm": 0},
        {"tool_choice": None},
        {"top_p": 1.5},
        {"seed": "1"},
        {"seed": 1},
        {"stop": ["a", ""]},
        {"service_tier": "flex"},
        {"extra_body": [1]},
        {"extra_body": {"stream": True}},
        {"extra_body": {"when": print}},
        {"extra_headers": {"X-A": "two\nlines"}},
        {"extra_headers": {"X A": "b"}},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        LLMEngine(**{"model": "claude-haiku-4-5"} | options)


@pytest.mark.parametrize(
    ("model", "options", "provider", "dialect"),
    [
        ("claude-opus-5", {}, "anthropic", "messages"),
        ("o3-mini", {}, "openai", "responses"),
        ("gemini-2.5-pro", {}, "google", "chat"),
        ("deepseek-chat", {}, "deepseek", "chat"),
        ("claude-opus-5", {"base_url": LOCAL}, "openai-compatible", "chat"),
        ("any", {"base_url": LOCAL, "provider": "anthropic"}, "anthropic", "messages"),
        ("gpt-5", {"base_url": "https://api.openai.com/v1"}, "openai", "chat"),
    ],
)
def test_the_name_or_address_picks_the_api(model, options, provider, dialect):
    engine = LLMEngine(model, **options)
    assert (engine.provider, engine.identity()["dialect"]) == (provider, dialect)


def test_a_misspelt_option_is_told_its_near_spelling():
    for build in (lambda **options: LLMEngine("gpt-5", **options), LLMEngine("gpt-5").replace):
        with pytest.raises(UsageError, match=r"temprature= is not an option of LLMEngine. Did you mean temperature=\?"):
            build(temprature=1)


@pytest.mark.parametrize(
    "options", [{"api_key": b"hush-hush"}, {"extra_headers": {"X-Key": "hush-hush\n"}}, {"extra_body": ["hush-hush"]}]
)
def test_a_secret_that_is_refused_is_not_shown(options):
    with pytest.raises(UsageError) as caught:
        LLMEngine("gpt-5", **options)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [{"top_p": 0.5}, {"seed": 0}, {"stop": "END"}, {"extra_body": {"top_k": 3}}, {"keep_reasoning": True}],
    ids=str,
)
def test_an_option_that_shapes_answers_changes_the_identity(options):
    assert LLMEngine("gemini-3.5-flash", **options).identity() != LLMEngine("gemini-3.5-flash").identity()


def test_identity_is_only_what_shapes_an_answer():
    shaping = {"system": "S", "temperature": 0, "thinking": False, "max_tokens": 9, "allow_truncated": True}
    other = {"api_key": "k", "request_timeout": 1, "price": (1, 2), "rpm": 1, "tpm": 1, "max_retries": 1}
    other |= {"service_tier": "flex", "extra_headers": {"X-A": "b"}, "native_output": False, "extra_body": {}}
    engine = LLMEngine("m", base_url="http://ann:pw@host:1/v1/", tool_choice="any", **shaping, **other)
    assert engine.identity() == shaping | {
        "model": "m",
        "dialect": "chat",
        "server": "host/v1",
        "tool_choice": "required",
    }
    assert LLMEngine("gpt-5").identity() == {"model": "gpt-5", "dialect": "responses"}


def test_endpoint_names_the_host_port_and_model(monkeypatch):
    assert LLMEngine("gpt-5").endpoint == "api.openai.com/gpt-5"
    monkeypatch.setenv("OPENAI_BASE_URL", LOCAL)
    assert LLMEngine("gpt-5").endpoint == "127.0.0.1:8000/gpt-5"


def test_check_names_a_missing_or_mangled_key(monkeypatch):
    engine = LLMEngine("gemini-2.5-pro")
    with pytest.raises(UsageError, match="GEMINI_API_KEY or GOOGLE_API_KEY is not set"):
        engine.check()
    monkeypatch.setenv("GOOGLE_API_KEY", "two\nlines")
    with pytest.raises(UsageError, match="GOOGLE_API_KEY holds a line break"):
        engine.check()


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com:443/v1", "OPENAI_API_KEY"),
        ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("https://gateway.example/other", "OPENAI_API_KEY"),
        ("https://gateway.example:8443/v1", NO_KEY),
        ("http://api.openai.com/v1", NO_KEY),
        ("https://api.openai.com.example/v1", NO_KEY),
        ("https://api.openai.com@host.example/v1", NO_KEY),
        (LOCAL, NO_KEY),
    ],
)
def test_a_vendors_key_is_chosen_only_for_its_own_hosts(monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    for vendor in VENDORS:
        monkeypatch.setenv(vendor.key_settings[0], vendor.key_settings[0])
    for provider in (COMPATIBLE, BY_NAME["openai"]):
        assert find_address(provider, parse_url(url, "base_url"), None).key == key


def test_a_price_is_listed_given_or_unknown():
    assert LLMEngine("claude-haiku-4-5").cost(100, 50) == 0.00035
    assert LLMEngine("openai/gpt-5", base_url="https://openrouter.ai/api/v1").cost(100, 50) == 0.000625
    assert LLMEngine("claude-never-made").cost(100, 50) is None
    assert LLMEngine("gpt-5", base_url=LOCAL).cost(100, 50) is None
    assert LLMEngine("gpt-5", base_url=LOCAL, price=(2, 4)).cost(100, 50) == 0.0004
    assert LLMEngine("gpt-5", price=(0, 0)).cost(100, 50) == 0


def test_quick_prices_agree_with_the_price_list():
    # DeepSeek's rates change with the time of day, which could fall between the two answers.
    providers = [provider for provider in get_snapshot().providers if provider.id in BY_NAME.keys() - {"deepseek"}]
    assert len(providers) == 5
    for listed in (Listed(model.id, provider.id) for provider in providers for model in provider.models):
        for tokens in (Tokens(123, 45), Tokens(BELOW_ANY_TIER, 90_000), Tokens(900_000, 45)):
            assert listed.cost(tokens) == pytest.approx(listed.look_up(tokens)), listed


def test_building_and_checking_an_engine_imports_no_sdk():
    program = """
import sys
from lazybridge_worker.models.engine import LLMEngine
engine = LLMEngine("gpt-5", api_key="k")
engine.check(), engine.identity(), engine.endpoint
print(sys.modules.keys() & {"openai", "anthropic", "genai_prices", "aiohttp", "httpx2"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
