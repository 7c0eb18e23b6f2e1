"""How options are checked, and kept from changing afterwards. A function's annotations are its rules."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, wraps
from itertools import product
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError

from lazybridge_worker.annotations import signature_of
from lazybridge_worker.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Must:
    """Goes in `Annotated`, to finish the sentence "It must be ...". A secret's value is never shown."""

    be: str
    secret: bool = False


def _not_text(items: Sequence[Any]) -> Sequence[Any]:
    if isinstance(items, str | bytes):
        raise ValueError("text is a sequence, but no list")
    return items


Name = Annotated[str, Field(pattern=r"\S"), Must("a name")]
Secret = Annotated[str, Must("text", secret=True)]
Count = Annotated[int, Field(gt=0), Must("a whole number above 0")]
CountOrZero = Annotated[int, Field(ge=0), Must("a whole number, 0 or more")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Must("a number above 0")]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Must("a number, 0 or more")]
Seconds = Annotated[Positive, Must("a number of seconds above 0")]
Items = Annotated[Sequence[Any], AfterValidator(_not_text), Must("a list")]
Function = Annotated[Callable[..., Any], Must("a function")]


def checked(
    error: type[UsageError] = UsageError, elsewhere: "type[Frozen] | None" = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Refuse a call whose arguments do not fit the annotations. Nothing is converted, or built before it is needed.

    `elsewhere` is a class whose options are often given here by mistake.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        owner, parameters = function.__qualname__.removesuffix(".__init__"), signature_of(function).parameters
        positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = [name for name, each in parameters.items() if each.kind is not each.VAR_POSITIONAL]
        takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        starred = [name for name, each in parameters.items() if each.kind is each.VAR_POSITIONAL]

        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            if not takes_any_keyword:
                check_names(owner, keywords, names, error, elsewhere)
            check_values(owner, dict(zip(positional, arguments, strict=False)) | keywords, function, error)
            for name, value in product(starred, arguments[len(positional) :]):
                check_values(f"One of {owner}", {name: value}, function, error)
            return function(*arguments, **keywords)

        return call

    return decorate


def check_names(
    owner: str,
    given: Collection[str],
    known: Collection[str],
    error: type[UsageError] = UsageError,
    elsewhere: "type[Frozen] | None" = None,
) -> None:
    for name in given:
        if name not in known:
            options = [each for each in known if each not in ("self", "cls")]
            near = get_close_matches(name, options, 1)
            advice = f"Did you mean {near[0]}=?" if near else f"Its options are: {', '.join(options)}."
            if elsewhere and name in elsewhere._option_names():
                advice = f"Give it to {elsewhere.__name__}(...)."
            raise error(f"{name}= is not an option of {owner}. {advice}")


def check_values(owner: str, values: Mapping[str, Any], annotated: Any, error: type[UsageError] = UsageError) -> None:
    """`annotated` is the function or class whose annotations they must fit."""
    hints = _hints(annotated)
    for name, value in values.items():
        if (hint := hints.get(name, Any)) is Any:
            continue
        try:
            _adapter(annotated, name).validate_python((value,))
        except ValidationError as invalid:
            must, problem = _must(hint), invalid.errors()[0]
            # What stands in for an object is often its address, such as a store's URL with the password.
            hidden = must.secret if must else problem["type"] == "is_instance_of"
            shown = f"a {type(value).__name__} that cannot be used" if hidden else f"{value!r:.80}"
            wanted = f"It must be {must.be}" if must else problem["msg"].replace("Input should", "It must")
            raise error(f"{owner}'s {name} is {shown}. {wanted}.") from None


@cache
def _hints(annotated: Any) -> dict[str, Any]:
    return get_type_hints(annotated, include_extras=True)


@cache
def _adapter(annotated: Any, name: str) -> TypeAdapter[Any]:
    in_tuple: Any = tuple  # pydantic takes no config for a bare dataclass or model
    return TypeAdapter(in_tuple[_hints(annotated)[name]], config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def _must(hint: Any) -> Must | None:
    if get_origin(hint) in (Union, UnionType):
        others = [each for each in get_args(hint) if each is not NoneType]
        return _must(others[0]) if len(others) == 1 else None
    return next((each for each in reversed(getattr(hint, "__metadata__", ())) if isinstance(each, Must)), None)


class Frozen:
    """Refuses a change to an option once `_freeze` is called. What was built from the old value would not follow it."""

    _frozen = False

    def _freeze(self) -> None:
        vars(self)["_frozen"] = True  # a frozen dataclass would refuse an assignment

    @classmethod
    def _option_names(cls) -> set[str]:
        """The keywords of its constructors."""
        constructors = (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base))
        parameters = (each for function in constructors for each in signature_of(function).parameters.values())
        return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD} - {"self"}

    def _how_to_change(self, name: str) -> str:
        return f"Build another, with {name}=."

    def _refuse_change(self, name: str) -> None:
        if self._frozen and not name.startswith("_") and name in self._option_names():
            advice = self._how_to_change(name)
            raise UsageError(f"{type(self).__name__}'s {name} cannot change once it is built. {advice}")

    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __setattr__(self, name: str, value: Any) -> None:
            self._refuse_change(name)
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_change(name)
        super().__delattr__(name)
