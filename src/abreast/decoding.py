"""Finds the encoding of a user's file."""

import math
from collections.abc import Sequence

# In order of preference. With UTF-16 that has no mark on this list, short files of any kind pass for it.
UNICODE = ("utf_8", "utf_16", "utf_32")
ENCODINGS = (*UNICODE, "cp1252")
_MOST_CHAOS = 0.8
"""Read as Windows-1252, Western text scores below this, and a sentence in another alphabet above it."""


def detect_encoding(sample: bytes, encodings: Sequence[str] = ENCODINGS) -> str | None:
    """Return the codec of the first of `encodings` that fits `sample`. It drops a byte-order mark."""
    from charset_normalizer import from_bytes  # Help and workers need not wait for it.

    # Under a threshold, valid UTF-8 with many symbols would lose to Windows-1252.
    matches = from_bytes(sample, cp_isolation=list(encodings), threshold=math.inf, preemptive_behaviour=False)
    has_utf_8 = not sample.decode(errors="ignore").isascii()  # which a code page would garble
    fitting = [
        each for each in matches if each.encoding in UNICODE or not (has_utf_8 or each.chaos >= _MOST_CHAOS)
    ]
    if (best := min(fitting, key=lambda match: encodings.index(match.encoding), default=None)) is None:
        return None
    return "utf-8-sig" if best.encoding == "utf_8" and best.bom else best.encoding.replace("_", "-")
