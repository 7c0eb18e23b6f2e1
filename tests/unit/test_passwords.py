"""No password is shown, however its address is written."""

import traceback
from pathlib import Path
from urllib.parse import quote

import pytest

from lazybridge_worker import Agent, LLMEngine
from lazybridge_worker.client import deployment
from lazybridge_worker.errors import UsageError
from lazybridge_worker.runtime.attempt import LONGEST_ERROR
from lazybridge_worker.settings import redact
from lazybridge_worker.store.database import Database
from lazybridge_worker.tracking.reach import reach_of
from lazybridge_worker.tracking.state import Mutations
from lazybridge_worker.urls import split_url

PASSWORDS = [f"zq{middle}xj" for middle in ("", "/", "@", "#", "?", "?a=", ":", "&", "/@#?", "%2F")] + ["12/zq", "/zq"]
STORES = [
    "postgresql://me:{password}@{place}/db",
    "postgresql+psycopg://me@azure:{password}@{place}/db?sslmode=disable",
    "postgresql://me@{place}/db?password={password}",
    "postgresql://me:{password}@{place},{place}/db",
    "postgresql://me:{password}@{place}:port/db",
    "mysql://me:{password}@{place}/db",
    "host=127.0.0.1 port={port} password={password}",
    "host=127.0.0.1 port={port} password = '{password} zq'",
    "Server=127.0.0.1;Password={password}",
]
BROKERS = [
    "redis://:{password}@{place}/0",
    "rediss://me:{password}@{place}/0",
    "redis://{place}/0?password={password}",
    "redis://:{password}@{place},{place}/0",
    "sentinel://:{password}@{place};sentinel://:{password}@{place}",
    "amqp://me:{password}@{place}//",
]
MISTYPED = [
    "postgresql://me:p@zq?a=xj@{place}/db",
    "postgresql:/me:{password}@{place}/db",
    "me:{password}@{place}/db",
    "postgresql://me:{password} zq@{place}",
]


def written(form, closed_url):
    place = closed_url.removeprefix("http://")
    return [form.format(password=password, place=place, port=place.partition(":")[2]) for password in PASSWORDS]


def assert_hidden(text):
    assert "zq" not in text and "xj" not in text, text


def assert_refused_without_it(act, *arguments):
    with pytest.raises(UsageError) as refusal:
        act(*arguments)
    assert_hidden("".join(traceback.format_exception(refusal.type, refusal.value, None)))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("form", STORES + BROKERS)
def test_text_that_quotes_an_address_loses_its_password(form, closed_url):
    for address in written(form, closed_url):
        hidden = redact(f"No reply from {address} today")
        assert_hidden(hidden)
        assert hidden.startswith("No reply from") and hidden.endswith(" today")


@pytest.mark.parametrize(
    "text", ["https://example.com/@me", "http://127.0.0.1:80/v1?to=me@example.com", "redis://host:6379/0", "a=b"]
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize("form", STORES + MISTYPED)
def test_a_store_that_cannot_be_opened_shows_no_password_and_becomes_no_file(form, closed_url):
    for address in written(form, closed_url):
        assert_refused_without_it(Database, address)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("form", BROKERS)
def test_a_broker_that_cannot_be_used_shows_no_password(form, closed_url, monkeypatch):
    for address in written(form, closed_url):
        monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", address)
        assert_refused_without_it(lambda: deployment.current().courier)


@pytest.mark.parametrize("password", [each for each in PASSWORDS if "%" not in each])
def test_a_password_is_read_whole_whether_escaped_or_not(password):
    for text in password, quote(password, safe=""):
        url = split_url(f"postgresql://me:{text}@one:1,[::1]:2/db?application_name=me@home")
        assert url == ("postgresql", "me", password, "one:1,[::1]:2", "/db", [("application_name", "me@home")])
        assert repr(url) == "postgresql://one:1,[::1]:2/db"


def test_a_stored_error_is_cut_to_its_start_and_its_end():
    def fail(_):
        raise ValueError(f"start {'x' * 1_000_000} end")

    message = Agent(fail).submit("task").result(60).error.message
    assert len(message) <= LONGEST_ERROR
    assert message.startswith("start x") and message.endswith("x end") and "1,000,010 characters" in message


@pytest.mark.parametrize("option", ["extra_headers", "base_url"])
def test_a_word_that_is_also_sent_to_a_server_still_counts_in_code(option):
    def digest_of(task):
        sent = {"extra_headers": {"X-Title": task}, "base_url": f"http://127.0.0.1/v1?task={task}"}
        LLMEngine("gpt-5", **{option: sent[option]})
        assert task not in redact(f"No such {task}.")
        return reach_of([task], Mutations()).digest

    assert digest_of(f"sentiment-{option}") != digest_of(f"toxicity-{option}")
