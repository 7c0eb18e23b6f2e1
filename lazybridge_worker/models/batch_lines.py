"""A line of a provider's batch file, sent as it stands: its fields come before the engine's options."""

from lazybridge_worker.errors import UsageError
from lazybridge_worker.models.base import Request
from lazybridge_worker.models.dialect import Json

API_NAMES = {"chat": "chat completions", "responses": "OpenAI's Responses API", "messages": "Anthropic's Messages API"}
SPELLED_BY_DIALECT = {"model", "messages", "input", "system", "instructions", "stream", "stream_options"}
LENGTHS = {"max_tokens", "max_completion_tokens"}
FORMATS = {"response_format", "text", "output_config"}
UNKEPT = ("logprobs", "top_logprobs", "audio", "background", "stream")  # they ask for what a result has no place for


def check_line(request: Request, model: str, api: str) -> None:
    """Refuse what would otherwise be ignored."""
    body, field = request.body, "params" if request.api == "messages" else "body"
    instead = f"--column {field}.{'input' if request.api == 'responses' else 'messages'} (column= in Python)"
    if (named := body.get("model", model)) != model:
        raise UsageError(
            f"The request is for the model {named!r:.80}, but the agent's is {model!r}. Give the agent that model; "
            f"or, to send only the messages, with the agent's own model and settings, give {instead}."
        )
    if request.api != api:
        raise UsageError(
            f"The request is written for {API_NAMES[request.api]}, which {model} is not called through. "
            f"To send only the messages, with the agent's own settings, give {instead}."
        )
    if body.get("n") not in (None, 1):
        raise UsageError("The request asks for several replies, with 'n'. Take that out, and use Agent.sample.")
    for name in UNKEPT:
        if body.get(name):
            raise UsageError(f"The request sets {name!r}, but only a whole reply's text is kept. Take that out.")
    if body.get("tools") and (request.tools or request.web_search):
        raise UsageError("The request has tools, and so has the agent. Take them out of one.")


def with_line(body: Json, request: Request) -> Json:
    own = {name: value for name, value in request.body.items() if name not in SPELLED_BY_DIALECT and value is not None}
    replaced = LENGTHS if LENGTHS & own.keys() else ()
    return {name: value for name, value in body.items() if name not in replaced} | own
