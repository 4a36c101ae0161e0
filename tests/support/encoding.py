"""Encodes rows as a run would, with no model."""

from abreast.options import resolve
from abreast.run.tokenize import open_tables, prepare_examples
from abreast.tasks.choice import choose_task
from abreast.tasks.text.vocabulary import Vocabulary
from support import tiny
from support.notices import with_notices


def prepare(model_type, rows, tokenizer=None, config=None, **options):
    """Choose the task and encode the rows, with no model. Return the task, its stores and the notices."""
    settings = resolve({"model": "unused", "train_file": rows, **options})
    tables, config = open_tables(settings), config or tiny.config(model_type)
    task_class = choose_task(settings, config, tables["train"])
    tokenizer = tokenizer or tiny.tokenizer(model_type != "llama")
    task = task_class(settings, config, Vocabulary(settings, config, tokenizer))
    return task, *with_notices(prepare_examples, task, tables)
