"""`when`: predicates for a Step's routes."""

import operator
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from lazybridge_worker.flow.envelope import Envelope
from lazybridge_worker.tracking.fingerprint import fingerprint


class Predicate:
    def __init__(
        self, test: Callable[[Envelope], Any], *identity: Any, sees_errors: bool = False, field: str | None = None
    ) -> None:
        self._test, self.sees_errors, self.__fingerprint__ = test, sees_errors, fingerprint(identity)
        self._identity, self.field = identity, field

    def __tracked__(self) -> tuple[Any, ...]:
        return self._identity

    def __call__(self, envelope: Envelope) -> Any:
        return self._test(envelope)

    def lacks_field(self, envelope: Envelope) -> bool:
        """Whether it tests a field that the payload does not have."""
        name, payload = self.field, envelope.payload
        return name is not None and not (name in payload if isinstance(payload, Mapping) else hasattr(payload, name))


class FieldTests:
    """Tests of one field of the payload, which may be a model or a dict. A missing field is None."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _test(self, verb: str, test: Callable[[Any, Any], Any], operand: Any = None) -> Predicate:
        def holds(envelope: Envelope) -> bool:
            payload = envelope.payload
            value = payload.get(self._name) if isinstance(payload, Mapping) else getattr(payload, self._name, None)
            return bool(test(value, operand))

        return Predicate(holds, self._name, verb, operand, field=self._name)

    def equals(self, value: Any) -> Predicate:
        """The field equals the value."""
        return self._test("equals", operator.eq, value)

    def not_equals(self, value: Any) -> Predicate:
        """The field does not equal the value."""
        return self._test("not_equals", operator.ne, value)

    def is_(self, value: Any) -> Predicate:
        """The field is that very object, such as None or True."""
        return self._test("is", operator.is_, value)

    def in_(self, values: Container[Any]) -> Predicate:
        """The field is among the values."""
        return self._test("in", lambda value, among: value in among, values)

    def not_in_(self, values: Container[Any]) -> Predicate:
        """The field is not among the values."""
        return self._test("not_in", lambda value, among: value not in among, values)

    def greater_than(self, bound: Any) -> Predicate:
        """The field is present and above the bound."""
        return self._test("greater", lambda value, other: value is not None and value > other, bound)

    def less_than(self, bound: Any) -> Predicate:
        """The field is present and below the bound."""
        return self._test("less", lambda value, other: value is not None and value < other, bound)

    def matches(self, pattern: str) -> Predicate:
        """The field is text in which the regular expression is found."""
        return self._test(
            "matches", lambda value, regex: isinstance(value, str) and regex.search(value), re.compile(pattern)
        )

    def empty(self) -> Predicate:
        """The field is None, or has a length of 0."""
        return self._test("empty", lambda value, _: _is_empty(value))

    def not_empty(self) -> Predicate:
        """The field is neither None nor of length 0."""
        return self._test("not_empty", lambda value, _: not _is_empty(value))


def _is_empty(value: Any) -> bool:
    return value is None or (hasattr(value, "__len__") and not len(value))


class When:
    """Builds predicates for a Step's `routes`, as in `when.field("kind").equals("urgent")`."""

    def field(self, name: str) -> FieldTests:
        """Tests of that field of the payload."""
        return FieldTests(name)

    def payload(self, test: Callable[[Any], Any]) -> Predicate:
        """Holds if the function is true of the payload."""
        return Predicate(lambda envelope: test(envelope.payload), "payload", test)

    def envelope(self, test: Callable[[Envelope], Any]) -> Predicate:
        """Holds if the function is true of the whole Envelope."""
        return Predicate(test, "envelope", test)

    def errored(self) -> Predicate:
        """The only predicate that is asked about a failed step. Without it, a failure ends the plan."""
        return Predicate(lambda envelope: not envelope.ok, "errored", sees_errors=True)


when = When()
