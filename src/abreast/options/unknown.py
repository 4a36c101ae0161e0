"""Says that an option is unknown, and suggests a name only where it is a slip for that name."""

import difflib
import re
from collections.abc import Collection

from abreast.redaction import redact

HELP = "`abreast train --help` lists the options."


def describe_unknown(spelled: str, known: Collection[str]) -> str:
    # What follows a name by mistake, as in "token: secret", is not repeated.
    word = redact(re.sub(r"(?s)(?<=[\s:=]).+", "...", spelled))
    return f"Unknown option {word!r}.{suggestion(word, known)}"


def suggestion(given: str, known: Collection[str]) -> str:
    """A sentence, with a leading space, that names what `given` misspells or abbreviates; else empty.

    Mere likeness is not enough: `lora_rank` is like `local_rank`, and `use_lora` like `use_dora`.
    """
    words = re.findall(r"[^\W_]+", given.lower())
    vocabulary = {word for name in known for word in name.split("_")}
    joined = "_".join(words)

    def is_meant(name: str) -> bool:
        parts = name.split("_")
        return "".join(words) == "".join(parts) or (
            len(words) == len(parts)
            and all(_is_slip(word, part, vocabulary) for word, part in zip(words, parts, strict=True))
        )

    completions = [name for name in known if name.startswith(f"{joined}_")]
    meant = list(filter(is_meant, known)) or (completions if len(completions) == 1 else [])
    nearest = difflib.get_close_matches(joined, meant, n=1, cutoff=0)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _is_slip(word: str, meant: str, vocabulary: Collection[str]) -> bool:
    from rapidfuzz.distance import OSA  # Only a mistake waits for it.

    if re.sub(r"\D", "", word) != re.sub(r"\D", "", meant):
        return False
    if word in (meant, f"{meant}s") or (len(word) >= 3 and meant.startswith(word)):
        return True
    if word in vocabulary or len(meant) < 3:
        return False
    if len(word) == len(meant) == 3 and sorted(word) != sorted(meant):  # gpu is not a slip for cpu
        return False
    return OSA.distance(word, meant) == 1
