"""Small tokenizers with any chat template, and the targets that a conversation gets under them."""

import importlib.util
import itertools
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from abreast.data.python_tables import python_table
from abreast.options import Settings
from abreast.tasks.text.chat.conversation import Conversation, ConversationReader
from abreast.tasks.text.chat.encoder import ChatEncoder
from abreast.tasks.text.rows import EncodingLog
from abreast.tasks.text.vocabulary import Vocabulary

_TRL_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TRL_TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(_TRL_FOLDER.glob("*.jinja"))}


def character_tokenizer(template, eos="<eos>"):
    """Each byte is a token, and so is each word that the template puts in angle brackets."""
    bytes_ = {symbol: number for number, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(bytes_, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<[^<>\s'\"{}]+>", template or ""))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=eos, chat_template=template
    )


def encoder_for(tokenizer):
    vocabulary = Vocabulary(Settings(model="m"), transformers.PretrainedConfig(), tokenizer)
    return ChatEncoder(vocabulary, EncodingLog("train", {}))


def encode(encoder, messages, **conversation):
    table = python_table([{"messages": messages}], "chats")
    (row,) = table
    read = ConversationReader(table).messages(row, "messages")
    return encoder.encode(row, Conversation(read, **conversation))


def targets(tokenizer, labels):
    """One text for each run of trained tokens."""
    runs = itertools.groupby(labels, lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_target, run in runs if is_target]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def result(content, name="tide"):
    return {"role": "tool", "name": name, "tool_call_id": f"id{name:_<7}", "content": content}


def call(name="tide", arguments=None):
    function = {"name": name, "arguments": arguments or {"port": "Brest"}}
    return {"id": f"id{name:_<7}", "type": "function", "function": function}


def tool(name):
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "Looks up", "parameters": parameters},
    }


SYSTEM = {"role": "system", "content": "SEEN rules"}
TOOLS = [tool("tide"), tool("wind")]
# What a model must only see says SEEN, and what it must say says SAID.
CONVERSATIONS = {
    "one turn": [user("SEEN 1"), assistant("SAID 1")],
    "turns": [user("SEEN 1"), assistant("SAID 1"), user("SEEN 2"), assistant("SAID 2")],
    "system": [SYSTEM, user("SEEN 1"), assistant("SAID 1"), user("SEEN 2"), assistant("SAID 2")],
    "reasoning": [
        *(user("SEEN 1"), assistant("SAID 1", reasoning_content="Hm.", thinking="Hm.")),
        *(user("SEEN 2"), assistant("SAID 2", reasoning_content="Ah.", thinking="Ah.")),
    ],
    "inline reasoning": [
        *(user("SEEN 1"), assistant("<think>\nHm.\n</think>\n\nSAID 1")),
        *(user("SEEN 2"), assistant("<think>\nAh.\n</think>\n\nSAID 2")),
    ],
    "last call": [user("SEEN 1"), assistant("", tool_calls=[call()])],
    "calls": [
        *(user("SEEN 1"), assistant("", tool_calls=[call()]), result("SEEN 2")),
        *(assistant("", tool_calls=[call("wind")], reasoning_content="Hm."), result("SEEN 3", "wind")),
        *(assistant("SAID 1"), user("SEEN 4"), assistant("SAID 2")),
    ],
    "parallel calls": [
        *(user("SEEN 1"), assistant("", tool_calls=[call(), call("wind")])),
        *(result("SEEN 2"), result("SEEN 3", "wind"), assistant("SAID 1")),
    ],
    "text beside a call": [
        *(user("SEEN 1"), assistant("SAID 1", tool_calls=[call()]), result("SEEN 2"), assistant("SAID 2")),
    ],
}
