"""Finds where each message stands in a rendered conversation, and which parts the template leaves out.

The conversation is rendered once more with a numbered anchor in each message. So nothing depends on what a
message says: it may be empty, or repeat the template's own words.
"""

import functools
import re
from collections.abc import Iterator

from abreast.tasks.text.chat.conversation import Conversation, Message
from abreast.tasks.text.chat.message_keys import REASONING_KEYS
from abreast.tasks.text.chat.template import ChatTemplate, TemplateRefusal

# Digits and underscores come through trimming, JSON escapes and changes of case as they are.
_ANCHOR = re.compile(r"_9081726354_\d+_\d+_")
CONTENT, REASONING, INLINE_REASONING, FIRST_CALL = range(4)
"""The parts of a message. Each further tool call takes the next number."""


def anchor(index: int, part: int) -> str:
    return f"_9081726354_{index}_{part}_"


def without_anchors(text: str) -> str:
    return _ANCHOR.sub("", text)


class AnchoredText:
    """A rendered conversation. A message's position is the end of its content, or of its last call's name."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self.template, self.conversation = template, conversation
        self.text: str = template.render(conversation.messages, conversation)
        self.anchored = [_with_anchors(message, index) for index, message in enumerate(conversation.messages)]
        rendered = template.render(self.anchored, conversation)
        self.found: dict[str, int] = {}
        """Each anchor that the template wrote, with its place in the rendering less its anchors."""
        removed = 0
        for match in _ANCHOR.finditer(rendered):
            self.found.setdefault(match[0], match.start() - removed)
            removed += len(match[0])
        self._is_exact = without_anchors(rendered) == self.text
        self.position = functools.cache(self._position)

    def last_anchor(self, index: int) -> str:
        calls = self.conversation.messages[index].get("tool_calls")
        return anchor(index, FIRST_CALL + len(calls) - 1 if calls else CONTENT)

    def dropped_parts(self) -> Iterator[tuple[int, int]]:
        """Yield the message's index and the part's number for each part that the template left out."""
        for index, message in enumerate(self.conversation.messages):
            yield from ((index, part) for part in _parts(message) if anchor(index, part) not in self.found)

    def _position(self, index: int, part: int | None = None) -> int:
        wanted = self.last_anchor(index) if part is None else anchor(index, part)
        if self._is_exact:
            return self.found[wanted]
        # An anchor has changed the text around it, as in an empty answer. This one is rendered by itself.
        messages = list(self.conversation.messages)
        messages[index] = self.anchored[index]
        rendered = self.template.render(messages, self.conversation)
        before, _, after = map(without_anchors, rendered.partition(wanted))
        if self.text.endswith(after):
            return len(self.text) - len(after)
        if self.text.startswith(before):
            return len(before)
        if self.text.endswith(after.lstrip()):  # the template trims a content that is all white space
            return len(self.text) - len(after.lstrip())
        raise TemplateRefusal(
            f"the place of message {index + 1} cannot be found in the chat template's text. "
            "Give a --chat_template that marks the assistant's turns with {% generation %}."
        )


def _parts(message: Message) -> list[int]:
    calls = message.get("tool_calls", ())
    thought, closing, content = message["content"].rpartition("</think>")
    parts = list(range(FIRST_CALL, FIRST_CALL + len(calls)))
    if content.strip() or not calls:
        parts.append(CONTENT)
    if message["role"] == "assistant":
        if any(isinstance(message.get(key), str) and message[key].strip() for key in REASONING_KEYS):
            parts.append(REASONING)
        if closing and thought.replace("<think>", "").strip():
            parts.append(INLINE_REASONING)
    return parts


def _with_anchors(message: Message, index: int) -> Message:
    message, parts = dict(message), _parts(message)
    if INLINE_REASONING in parts:
        thought, closing, rest = message["content"].partition("</think>")
        message["content"] = _ending_in(thought, anchor(index, INLINE_REASONING)) + closing + rest
    if CONTENT in parts:
        message["content"] = _ending_in(message["content"], anchor(index, CONTENT))
    if REASONING in parts:
        for key in REASONING_KEYS:
            if isinstance(message.get(key), str):
                message[key] = _ending_in(message[key], anchor(index, REASONING))
    if "tool_calls" in message:
        calls = []
        for part, call in enumerate(message["tool_calls"], FIRST_CALL):
            name = {"name": call["function"]["name"] + anchor(index, part)}
            calls.append(call | (name if "name" in call else {}) | {"function": call["function"] | name})
        message["tool_calls"] = calls
    return message


def _ending_in(text: str, ending: str) -> str:
    """Put `ending` before the trailing white space, which a template may trim."""
    kept = text.rstrip()
    return kept + ending + text[len(kept) :]
