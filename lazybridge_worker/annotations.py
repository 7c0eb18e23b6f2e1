"""Reading annotations alike on every Python.

From 3.14 one may name, without quotes, a type that is imported only for type checkers. It is read as if in quotes.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any, ForwardRef, get_args

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def annotations_of(owner: Any) -> dict[str, Any]:
        try:
            return get_annotations(owner)
        except (NameError, AttributeError):
            texts, hints = (get_annotations(owner, format=form) for form in (Format.STRING, Format.FORWARDREF))
            return {name: texts[name] if _is_undefined(hint) else hint for name, hint in hints.items()}

    def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)

    def _is_undefined(hint: Any) -> bool:
        parts = hint if isinstance(hint, list) else get_args(hint)  # a Callable has a list of its parameters
        return isinstance(hint, ForwardRef) or any(map(_is_undefined, parts))

else:
    annotations_of, signature_of = inspect.get_annotations, inspect.signature
