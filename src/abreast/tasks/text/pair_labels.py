"""Reads the label that says whether the two texts of a row belong together."""

import re
from collections.abc import Collection

from abreast.data import Row, Table
from abreast.errors import UsageError
from abreast.tasks.text.row_sample import RowSample

_LABEL = re.compile(
    r"(.*_)?(labels?|score|relevance|relatedness|similarity|rating|grade|judge?ment)|scores|sim|rel|target|y"
    r"|(is_)?(relevant|duplicate|match|similar|related|paraphrase|correct|selected)|is_positive"
)
_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "-1", "-1.0", "false", "no")


def pair_label_column(table: Table, texts: Collection[str | None]) -> str | None:
    """Return the column that labels the pairs. Refuse one of yes and no whose name does not tell."""
    sample = RowSample(table)
    others = {name: column for name, column in sample.spelling.items() if column not in texts}
    labels = [column for name, column in others.items() if _LABEL.fullmatch(name) and name in sample.names]
    if len(labels) > 1:
        raise UsageError(
            f"{table.name} labels its pairs twice, in {labels[0]!r} and {labels[1]!r}. Remove one of the two."
        )
    for name, column in others.items() if not labels else ():
        values = [str(value).strip().lower() for value in sample.values(name)]
        if len(values) > 2 and len(set(values)) > 1 and set(values) <= {*_YES, *_NO}:
            raise UsageError(
                f"{table.name}: {column!r} holds yes and no, and every pair would be drawn together whatever "
                "it says. If it marks the pairs that belong together, name it label. Otherwise remove it."
            )
    return labels[0] if labels else None


def is_related(row: Row, column: str) -> bool | None:
    """Return what the row's label says, or None if it has none."""
    value = row.values.get(column)
    text = "" if value is None else str(value).strip().lower()
    if text in ("", "nan"):
        return None
    if text not in (*_YES, *_NO):
        raise UsageError(
            f"{row.where}: {column!r} is {value!r:.60}, and embedding knows only pairs that belong together "
            "(1) and pairs that do not (0). Turn the label into 1 and 0, or keep the related pairs and "
            "remove the column. To predict it from both texts, give --task classification."
        )
    return text in _YES
