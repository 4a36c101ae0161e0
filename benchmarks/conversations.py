"""Turns the rows of the shared data into chats and preference pairs."""

import random

_MOST_CHARACTERS = 400
_EARLIER_EXCHANGES = 3


def _turn(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def intent_chats(rows: list[dict]) -> list[dict]:
    """Each of Banking77's questions follows a system prompt that lists the labels, and its label answers."""
    labels = "\n".join(sorted({row["label"] for row in rows}))
    system = _turn("system", f"Answer with the intent of the customer's message. It is one of:\n{labels}")
    return [
        {"messages": [system, _turn("user", row["text"]), _turn("assistant", row["label"])]} for row in rows
    ]


def short_exchanges(rows: list[dict]) -> list[dict]:
    return [row for row in rows if len(row["prompt"] + row["completion"]) <= _MOST_CHARACTERS]


def preference_chats(rows: list[dict]) -> list[dict]:
    """Three of Dolly's short exchanges and a fourth question, with its own answer and another row's.

    No row is used twice, so pairs share nothing with each other but the template's first tokens.
    """
    short = short_exchanges(rows)
    random.Random(0).shuffle(short)
    exchanges = ([_turn("user", row["prompt"]), _turn("assistant", row["completion"])] for row in short)
    groups = zip(*[exchanges] * (_EARLIER_EXCHANGES + 2), strict=False)
    return [
        {
            "prompt": [*(turn for exchange in earlier for turn in exchange), question],
            "chosen": [answer],
            "rejected": [other],
        }
        for *earlier, (question, answer), (_, other) in groups
        if answer != other
    ]
