"""An engine's requests: their bodies, and asking again without a schema or cache marks that a server refuses."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from lazybridge_worker.errors import AccountFault, StageError
from lazybridge_worker.models import faults, media
from lazybridge_worker.models.base import Reply, Request
from lazybridge_worker.models.batch_lines import FORMATS, with_line
from lazybridge_worker.models.cache_marks import OWN_MARKS, Outline, with_marks
from lazybridge_worker.models.cache_terms import CacheTerms
from lazybridge_worker.models.calls import ApiCaller
from lazybridge_worker.models.dialect import Dialect, Json, Options
from lazybridge_worker.models.extras import merged
from lazybridge_worker.models.providers import CHAT, RESPONSES
from lazybridge_worker.models.schemas import Strict, strict_form

_refused_schemas: set[tuple[str, str]] = set()  # by endpoint
_takes_caching: dict[str, bool] = {}  # by endpoint, once it has answered


class Bodies(NamedTuple):
    first: Json  # which holds the answer to `strict`, if there is one
    plain: Json  # for a server that refuses that
    strict: Strict | None


class EngineOptions(Options, Protocol):
    native_output: bool
    searches_web: bool

    @property
    def endpoint(self) -> str: ...


class Requests:
    def __init__(
        self, engine: EngineOptions, dialect: Dialect, extra_body: Json, terms: CacheTerms | None, api_key: str | None
    ) -> None:
        self._engine, self._dialect, self._extra_body, self._api_key = engine, dialect, extra_body, api_key
        # Whoever sets the cache's own fields has taken charge of it.
        self.cache_terms = terms if OWN_MARKS.isdisjoint(extra_body) else None

    async def send(self, caller: ApiCaller, request: Request, on_text: Callable[[str], None] | None) -> Reply:
        terms = self.cache_terms
        is_untried = terms and (request.marks or terms.always) and self._engine.endpoint not in _takes_caching
        return await (self._try_caching if is_untried else self._ask)(caller, request, on_text)

    async def _try_caching(self, caller: ApiCaller, request: Request, on_text: Callable[[str], None] | None) -> Reply:
        """A gateway, or a deployment whose name misleads, may refuse the fields. Asking again without them tells."""
        endpoint = self._engine.endpoint
        try:
            reply, takes_caching = await self._ask(caller, request, on_text), True
        except StageError as fault:
            if not faults.may_be_about_the_schema(fault):
                raise
            reply, takes_caching = await self._ask(caller, request, on_text, caching=False), False
        _takes_caching[endpoint] = takes_caching
        return reply

    async def _ask(
        self, caller: ApiCaller, request: Request, on_text: Callable[[str], None] | None, caching: bool = True
    ) -> Reply:
        first, plain, strict = self.bodies(request, on_text is not None, caching)
        if not strict:
            return await caller.send(plain, request, on_text)
        try:
            heard = (lambda piece: None) if on_text and strict.wrapped else on_text
            reply = await caller.send(first, request, heard)
            reply.text = strict.answer_in(reply.text)
            return reply
        except StageError as fault:
            if not faults.may_be_about_the_schema(fault):
                raise
        reply = await caller.send(plain, request, on_text)
        # Only now is it known that the schema was the trouble.
        _refused_schemas.add((self._engine.endpoint, request.schema))
        return reply

    def bodies(self, request: Request, streamed: bool, caching: bool = True) -> Bodies:
        """For live calls and for the lines of a provider's batch, so that the two cannot differ."""
        if request.web_search and not self._engine.searches_web:
            message = f"{self._engine.model} has no hosted web search. Give it a search tool."
            raise AccountFault("UnsupportedSetting", message, certain=True)
        dialect = self.dialect_for(request.api)
        body = dialect.body(self._engine, request, streamed)
        terms = self._terms_for(request) if caching else None
        plain = with_marks(self._completed(body, request), dialect.name, terms, request.marks)
        strict = strict_form(request.schema, dialect.takes_bounds) if self._offers_schema(request) else None
        if not strict or not (demand := dialect.demand(self._engine, request, strict.schema)):
            return Bodies(plain, plain, None)
        first = with_marks(self._completed(merged(body, demand), request), dialect.name, terms, request.marks)
        return Bodies(first, plain, strict)

    def outline(self, request: Request) -> Outline | None:
        """None if its caching is not ours to arrange. It needs none of the files' bytes."""
        if not self._terms_for(request):
            return None
        dialect, files = self.dialect_for(request.api), request.files
        stand_ins = {file["digest"]: file["digest"].encode() for file in files}
        body = dialect.body(self._engine, replace(request, contents=stand_ins) if files else request, False)
        apart = [request.schema, self._api_key]
        tokens_a_file = sum(media.file_tokens(file, self._engine.model) for file in files) // (len(files) or 1)
        outline = Outline(self._completed(body, request), dialect.name, apart, tokens_a_file)
        return None if outline.has_own_marks else outline

    def _terms_for(self, request: Request) -> CacheTerms | None:
        if not self.cache_terms or not OWN_MARKS.isdisjoint(request.body):
            return None
        return self.cache_terms if _takes_caching.get(self._engine.endpoint, True) else None

    def dialect_for(self, api: str) -> Dialect:
        """Whoever serves the Responses API serves chat completions too."""
        return CHAT if api == CHAT.name and self._dialect is RESPONSES else self._dialect

    def _completed(self, body: Json, request: Request) -> Json:
        body = merged(body, self._extra_body) if self._extra_body else body
        return with_line(body, request) if request.body else body

    def _offers_schema(self, request: Request) -> bool:
        if not (request.schema and self._engine.native_output) or "response_format" in self._extra_body:
            return False
        return FORMATS.isdisjoint(request.body) and (self._engine.endpoint, request.schema) not in _refused_schemas
