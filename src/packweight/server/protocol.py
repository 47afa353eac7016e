"""The requests and the errors of OpenAI's protocol. A field that is not here is refused."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MOST_CHOICES = 16
MOST_TEXTS = 2048


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            # Of the alternatives of a union, the one that got furthest says most.
            worst = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            place = ".".join(str(part) for part in worst["loc"] if not re.search(r"\[|^(constrained-)?str$", str(part)))
            problem = "this server does not support it" if worst["type"] == "extra_forbidden" else worst["msg"]
            message = f"{place or 'the body'}: {problem}"[:500]
            raise ApiError(400, message, str(worst["loc"][0])[:100] if worst["loc"] else None) from None


_Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
Texts = str | list[str] | list[int] | list[list[int]]


def listed(texts: Texts) -> list[Any]:
    """Each is a text or a list of token ids."""
    return [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else list(texts)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(Fields):
    model: str | None = None
    user: str | None = None  # it only labels a request for whoever keeps records, and we keep none


class GenerationRequest(Request):
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    prompt: Texts
    max_tokens: _Count | None = 16
    logprobs: _Alternatives | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class EmbeddingRequest(Request):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: str
    detail: Literal["auto"] = "auto"


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client sends its own additions back


class ToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None


class Function(Fields):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class NamedFunction(Fields):
    name: str


class ToolChoice(Fields):
    type: Literal["function"]
    function: NamedFunction


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # it is always kept to


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False
    modalities: list[Literal["text"]] = ["text"]
    service_tier: Literal["auto", "default"] = "auto"
