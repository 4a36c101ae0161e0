"""Finds where the assistant's turns start and end in a rendered conversation.

A turn starts where the generation prompt stops, and ends where the conversation would if the turn were its
last. Templates rewrite a turn once others follow it, so these shorter renderings are compared with the whole
one only from an anchor on.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from abreast.tasks.text.chat.conversation import REASONING_KEYS, Conversation, Message
from abreast.tasks.text.chat.template import ANSWER, CONTROL_TOKEN, QUESTION, ChatTemplate, TemplateRefusal

# Digits and underscores come through trimming, JSON escapes and changes of case as they are.
_ANCHOR = re.compile(r"_9081726354_\d+_\d+_")
CONTENT, REASONING, INLINE_REASONING, FIRST_CALL = range(4)
"""The parts of a message. Each further tool call takes the next number."""
_NEXT_CONTROL_TOKEN = re.compile(rf"\s*(?:{CONTROL_TOKEN.pattern})")
_REASONING_TOKEN = re.compile(r"[<\[][^<>\[\]\s]*(?:think|channel)[^<>\[\]\s]*[>\]]", re.IGNORECASE)
_USE_MARKERS = "Give a --chat_template that marks the assistant's turns with {% generation %}."


def anchor(index: int, part: int) -> str:
    return f"_9081726354_{index}_{part}_"


def _without_anchors(text: str) -> str:
    return _ANCHOR.sub("", text)


class AnchoredText:
    """A rendered conversation. A message's position is the end of its content, or of its last call's name.

    The conversation is rendered once more with a numbered anchor in each message. So nothing depends on what
    a message says: it may be empty, or repeat the template's own words.
    """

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
        self._is_exact = _without_anchors(rendered) == self.text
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
        before, _, after = map(_without_anchors, rendered.partition(wanted))
        if self.text.endswith(after):
            return len(self.text) - len(after)
        if self.text.startswith(before):
            return len(before)
        if self.text.endswith(after.lstrip()):  # the template trims a content that is all white space
            return len(self.text) - len(after.lstrip())
        raise TemplateRefusal(
            f"the place of message {index + 1} cannot be found in the chat template's text. {_USE_MARKERS}"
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


class TurnFormat(NamedTuple):
    """What a template writes around an answer."""

    header: str
    """What the generation prompt adds to a question, less any start of a reasoning."""
    inner: str
    """The last turn up to the end of its answer, with its reasoning. Nothing in it ends a turn."""
    last_end: str
    """The end of the last turn. It is empty where only the next turn's first token ends a turn."""
    earlier_end: str
    """The end of a turn that a question follows."""
    trailer: str
    """A generation prompt that the template writes after the last turn, though it was not asked to."""
    always_prompts: bool
    """Whether the generation prompt is part of every question, whatever follows."""

    @classmethod
    def of(cls, template: ChatTemplate) -> "TurnFormat":
        messages = [QUESTION, ANSWER, QUESTION, ANSWER | {"reasoning_content": "Well.", "thinking": "Well."}]
        probe = AnchoredText(template, Conversation(messages))
        if any(part == CONTENT for _, part in probe.dropped_parts()):
            raise TemplateRefusal(
                "the chat template leaves out the text of messages. Give another with --chat_template."
            )
        asked, prompt = (
            template.render(
                probe.anchored[:3], probe.conversation, add_generation_prompt=is_prompt
            ).partition(probe.last_anchor(2))[2]
            for is_prompt in (False, True)
        )
        header = _split_at_reasoning(prompt[_shared_length(prompt, asked, 0) :])[0]
        start = probe.position(2) + _shared_length(prompt, probe.text, probe.position(2))
        last, trailer = probe.text[probe.position(3) :].rstrip(), ""
        token = CONTROL_TOKEN.search(last)
        if asked == prompt and token and asked.rstrip().endswith(last[token.end() :]):
            last, trailer = last[: token.end()], last[token.end() :]
        following = probe.text[probe.position(1) :]
        earlier = last[: _shared_length(last, following, 0)].rstrip()
        if not earlier and (token := _NEXT_CONTROL_TOKEN.match(following)):
            earlier = token[0]
        # A header that two answers in a row share belongs to their question.
        always = asked == prompt or template.probe([QUESTION, ANSWER, ANSWER]).count(header) == 1
        return cls(header, probe.text[start : probe.position(3)], last, earlier, trailer, always)


class Turns:
    def __init__(self, rendered: AnchoredText, turn_format: TurnFormat) -> None:
        self._rendered, self._format = rendered, turn_format
        self._messages = rendered.conversation.messages
        self.text = rendered.text + self._missing_end()
        self.skips_reasoning = False
        """Whether a turn has reasoning that is no target, since the generation prompt turns thinking off."""

    def spans(self, index: int) -> list[tuple[int, int]]:
        """Return the start and the end of each stretch of the text that this turn is written in."""
        spans = [(self._start(index), self._end(index))]
        found, content = self._rendered.found, anchor(index, CONTENT)
        is_last = index + 1 == len(self._messages)
        if not is_last and found.get(content, 0) > found[self._rendered.last_anchor(index + 1)]:
            spans.append(self._text_after_results(index))
        return spans

    def _text_after_results(self, index: int) -> tuple[int, int]:
        """Gemma 4 writes the text beside a tool call after the call's results."""
        rendered = self._rendered
        following = range(index + 1, len(self._messages))
        results = list(itertools.takewhile(lambda i: self._messages[i]["role"] == "tool", following))
        if not results:
            raise TemplateRefusal(
                f"the chat template writes message {index + 1} after the next. {_USE_MARKERS}"
            )
        silent = [rendered.anchored[index] | {"content": ""}, *(rendered.anchored[i] for i in results)]
        closing = self._after(self._render(self._context(index) + silent), results[-1])
        start = rendered.position(results[-1])
        start += _shared_length(closing, self.text, start)
        end = rendered.position(index, CONTENT)
        if self.text.startswith(self._format.earlier_end, end):
            end += len(self._format.earlier_end)
        return start, end

    def as_last_turn(self, index: int) -> str:
        """Render the turn, with its anchors, as the end of a conversation."""
        return self._render([*self._context(index), self._rendered.anchored[index]])

    def _start(self, index: int) -> int:
        latest = self._rendered.position(index)
        earliest = self._rendered.position(index - 1) if index else 0
        if any(message["role"] == "user" for message in self._messages[:index]):
            opened = self._render(self._context(index), add_generation_prompt=True)
            prompt = self._after(opened, index - 1)
        else:  # many templates refuse a conversation without a question, so the prompt is that of a probe
            opened = self._render([QUESTION], add_generation_prompt=True)
            prompt = opened[_shared_length(opened, self._render([QUESTION]), 0) :]
            earliest = self.text.find(_split_at_reasoning(prompt)[0], earliest, latest) if prompt else -1
            if earliest < 0:
                raise TemplateRefusal(
                    f"message {index + 1} is an answer before any question, and the chat template does not "
                    'show where it starts. Remove it, or give it "weight": 0.'
                )
        header, prefill = _split_at_reasoning(prompt)
        start = earliest + _shared_length(header, self.text, earliest)
        usual = self._format.header
        if usual not in header and CONTROL_TOKEN.search(usual) and self.text.startswith(usual, start):
            start += len(usual)  # some templates give no generation prompt after a tool's result
        if prefill.endswith("\n") and self.text.startswith(prefill + "\n</think>", start):
            start += len(prefill) + 1  # the two line breaks are one token, which no prompt is followed by
        elif self.text.startswith(prefill, start):
            start += len(prefill)
        elif prefill and self._format.always_prompts and self.text.startswith("</think>", start):
            start += len("</think>")  # it has taken the place of the prompt's <think>
        elif "</think>" in prefill and self.text[start:latest].lstrip().startswith("<think>"):
            closing = prefill[prefill.index("</think>") :]
            if (closed := self.text.find("</think>", start, latest)) >= 0:
                self.skips_reasoning = True
                start = closed + _shared_length(closing, self.text, closed)
        return min(start, latest)

    def _end(self, index: int) -> int:
        position = self._rendered.position(index)
        closing = self._after(self.as_last_turn(index), index).rstrip().removesuffix(self._format.trailer)
        shared = closing[: _shared_length(closing, self.text, position)].rstrip()
        end = position + len(shared)
        has_ended = self._format.last_end and (shared == closing or shared.endswith(self._format.earlier_end))
        if not has_ended and (token := _NEXT_CONTROL_TOKEN.match(self.text, end)):
            return token.end()
        return end

    def _missing_end(self) -> str:
        """Return the token that would end the last answer, for a template that writes it only later."""
        last = len(self._messages) - 1
        if self._format.last_end or self._messages[last]["role"] != "assistant":
            return ""
        following = QUESTION | {"role": "tool"} if "tool_calls" in self._messages[last] else QUESTION
        continued = self._render([*self._context(last), self._rendered.anchored[last], following])
        written = self._rendered.text[self._rendered.position(last) :]
        rest = self._after(continued, last)
        token = _NEXT_CONTROL_TOKEN.match(rest, len(written)) if rest.startswith(written) else None
        return token[0] if token else ""

    def _context(self, index: int) -> list[Message]:
        """Return the few messages before a turn that shape its start and end, so that time stays linear."""
        anchored = self._rendered.anchored
        earlier = range(index - 1, -1, -1)
        question = next((i for i in earlier if anchored[i]["role"] == "user"), None)
        if question is None:
            return [*anchored[:index], QUESTION]
        answer = next(i for i in earlier if i == question or anchored[i]["role"] == "assistant")
        system = anchored[:1] if anchored[0]["role"] == "system" else []
        return [*system, anchored[question], *anchored[max(answer, question + 1) : index]]

    def _after(self, rendering: str, index: int) -> str:
        _, found, rest = rendering.partition(self._rendered.last_anchor(index))
        if not found:
            raise TemplateRefusal(
                f"the chat template leaves out message {index + 1} where it comes last. {_USE_MARKERS}"
            )
        return _without_anchors(rest)

    def _render(self, messages: list[Message], **options: bool) -> str:
        return self._rendered.template.render(messages, self._rendered.conversation, **options)


def _split_at_reasoning(prompt: str) -> tuple[str, str]:
    """Split a generation prompt into the turn's header and the start of a reasoning that it may fill in."""
    token = _REASONING_TOKEN.search(prompt)
    return (prompt[: token.start()], prompt[token.start() :]) if token else (prompt, "")


def _shared_length(expected: str, text: str, start: int) -> int:
    """Count the characters of `expected` that `text` has from `start` on, but no half of a control token."""
    actual = text[start : start + len(expected)]
    length = next((i for i, character in enumerate(actual) if character != expected[i]), len(actual))
    for token in CONTROL_TOKEN.finditer(expected):
        if token.start() < length < token.end():
            return token.start()
    return length
