"""OpenAI's messages, tools and settings, as chat templates take them."""

import base64
import json
import re
from typing import Any

from packweight.chat.prompts import Prompter
from packweight.server.protocol import ApiError, ChatRequest, ImagePart, Message, TextPart, ToolCall


def template_messages(request: ChatRequest, prompter: Prompter) -> list[dict[str, Any]]:
    return [_message(message, prompter) for message in request.messages]


def _message(message: Message, prompter: Prompter) -> dict[str, Any]:
    role = "system" if message.role == "developer" and "developer" not in prompter.template else message.role
    result: dict[str, Any] = {"role": role, "content": _content(message, prompter)}
    result |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if reasoning := message.reasoning_content or message.reasoning:
        result["reasoning_content"] = reasoning
        if not result["content"]:  # gpt-oss has a name of its own, and takes only one of the two
            result["thinking"] = reasoning
    calls = list(map(_call, message.tool_calls))
    if calls and "tool_calls" not in prompter.template:  # it would drop them
        lines = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
        return result | {"content": "\n".join(filter(None, (str(result["content"]), *lines)))}
    return result | ({"tool_calls": calls} if calls else {})


def _content(message: Message, prompter: Prompter) -> Any:
    if isinstance(message.content, str):
        return message.content
    texts = [part.text for part in message.content if isinstance(part, TextPart)]
    if len(texts) == len(message.content):
        return "\n".join(texts)
    if prompter.processor is None:
        raise ApiError(400, "this model takes no images; a GGUF file needs --mmproj for them", "messages")
    return [_image(part) if isinstance(part, ImagePart) else part.model_dump() for part in message.content]


def _image(part: ImagePart) -> dict[str, Any]:
    header, _, data = part.image_url.url.partition(",")
    if not re.fullmatch(r"data:[^,]*;base64", header):
        raise ApiError(400, "an image comes inline, as a data: URL in base64; no URL or file is opened", "messages")
    try:
        return {"type": "image", "image": base64.b64decode(data)}
    except ValueError as error:
        raise ApiError(400, f"an image is not in base64: {error}", "messages") from error


def _call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the arguments of the tool call {call.id:.100} are not JSON", "messages") from error
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def template_tools(request: ChatRequest, prompter: Prompter) -> list[dict[str, Any]] | None:
    if not request.tools or request.tool_choice == "none":
        return None
    if request.tool_choice == "auto" and not re.search(r"\btools\b", prompter.template):
        raise ApiError(400, "this model's chat template has no place for tools", "tools")
    return [tool.model_dump(exclude={"function": {"strict"}}) for tool in request.tools]


def template_arguments(request: ChatRequest, prompter: Prompter) -> dict[str, Any]:
    for name in request.chat_template_kwargs:
        if not prompter.takes(name):
            raise ApiError(400, f"this model's chat template has no argument {name!r:.100}", "chat_template_kwargs")
    if (effort := request.reasoning_effort) is None:
        return request.chat_template_kwargs
    switch = prompter.thinking(effort != "none")
    level = {"reasoning_effort": effort} if effort != "none" and prompter.takes("reasoning_effort") else {}
    if not (switch if effort == "none" else level):
        problem = (
            "cannot switch reasoning off" if effort == "none" else 'has no levels of effort, only "none" or nothing'
        )
        raise ApiError(400, f"this model's chat template {problem}", "reasoning_effort")
    return switch | level | request.chat_template_kwargs
