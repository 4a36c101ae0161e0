"""Renders conversations, in the form that a tokenizer's chat template needs them."""

import functools
import json
import re
from typing import Any

import jinja2

from abreast.errors import UsageError
from abreast.tasks.text.chat.conversation import REASONING_KEYS, Conversation, Message

CONTROL_TOKEN = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]")
"""How templates spell their special tokens, such as <|im_end|> and [/INST]."""
QUESTION: Message = {"role": "user", "content": "A question of the probe."}
ANSWER: Message = {"role": "assistant", "content": "An answer of the probe."}
_THOUGHT = "A thought of the probe."
_ARGUMENTS = {"key": "A value of the probe."}


class TemplateRefusal(UsageError):
    """The template cannot give this conversation its targets. The caller adds the row's location."""


class ChatTemplate:
    """Templates differ in the input that they take, so each is first tried on short conversations."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: list[Message], conversation: Conversation, **options: Any) -> Any:
        """Render `messages` with the tools and the template arguments of `conversation`."""
        if self._needs_parts:
            messages = [_in_parts(message) for message in messages]
        options = conversation.template_arguments | {"tools": conversation.tools, "tokenize": False} | options
        return self._apply(messages, **options)

    def has_generation_markers(self, conversation: Conversation) -> bool:
        source = self.tokenizer.get_chat_template(tools=conversation.tools)
        return re.search(r"{%[-+]?\s*generation\s*[-+]?%}", source) is not None

    def reads(self, key: str, conversation: Conversation) -> bool:
        """Whether the text changes if the messages lose this key, or get another value for it."""
        messages = conversation.messages
        lacking = [{name: value for name, value in each.items() if name != key} for each in messages]
        changed = [each | {key: not each[key]} if key in each else each for each in messages]
        text = self.render(messages, conversation)
        try:
            return any(self.render(other, conversation) != text for other in (lacking, changed))
        except TemplateRefusal:
            return True

    def with_fitting_arguments(self, message: Message) -> Message:
        """Give the arguments of a message's tool calls as an object or as JSON, as the template needs."""
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            function = call["function"]
            fitting = {"arguments": self._fitting(function["arguments"])}
            outer = fitting if "arguments" in call else {}
            calls.append(call | outer | {"function": function | fitting})
        return message | {"tool_calls": calls}

    def with_fitting_reasoning(self, message: Message) -> Message:
        """Return a copy of the message that has its reasoning under a key which the template reads."""
        given = [key for key in REASONING_KEYS if message.get(key)]
        if not given or not self._reasoning_keys or set(given) & set(self._reasoning_keys):
            return dict(message)
        return message | {self._reasoning_keys[0]: message[given[0]]}

    @functools.cached_property
    def _reasoning_keys(self) -> list[str]:
        return [key for key in REASONING_KEYS if _THOUGHT in self.probe([QUESTION, ANSWER | {key: _THOUGHT}])]

    def _fitting(self, arguments: Any) -> Any:
        takes_objects, takes_text = self._argument_forms
        if not isinstance(arguments, str):
            return (
                json.dumps(arguments, ensure_ascii=False) if takes_text and not takes_objects else arguments
            )
        if takes_text:
            return arguments
        try:
            return json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise TemplateRefusal(
                f"the arguments of a tool call are text, but not JSON ({error}). Correct them."
            ) from error

    @functools.cached_property
    def _argument_forms(self) -> tuple[bool, bool]:
        """Whether the template writes a call rightly from an object, and whether from JSON text."""

        def rendered(arguments: Any) -> str:
            function = {"name": "probe", "arguments": arguments}
            call = {"id": "123456789", "type": "function", "function": function, **function}
            return self.probe([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])

        text = json.dumps(_ARGUMENTS)
        from_object, from_text = rendered(_ARGUMENTS), rendered(text)
        if _ARGUMENTS["key"] in from_object and repr(_ARGUMENTS) not in from_object:
            return True, from_text == from_object
        return False, text in from_text

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether the template takes content only as a list of parts, as those of some vision models do."""

        def is_whole(text: str) -> bool:
            return QUESTION["content"] in text and ANSWER["content"] in text

        if is_whole(self.probe([QUESTION, ANSWER])):
            return False
        return is_whole(self.probe([_in_parts(QUESTION), _in_parts(ANSWER)]))

    def probe(self, messages: list[Message]) -> str:
        """Render the messages. A template that refuses their form gives an empty text."""
        try:
            return self._apply(messages, tokenize=False)
        except TemplateRefusal:
            return ""

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateRefusal(
                f"the chat template refuses this conversation: {str(error).rstrip('.')}. "
                "Change the row, or give another template with --chat_template."
            ) from error


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
