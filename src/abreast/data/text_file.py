"""Opens a data file as text, and checks before any work starts that all of it decodes."""

import codecs
import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from abreast.data.file_bytes import open_bytes, read_chunks
from abreast.data.limits import MAX_ROW_CHARACTERS, too_long_error
from abreast.decoding import encoding_from_bom, reads_as_windows_1252
from abreast.errors import UsageError

HEAD_CHARACTERS = 1 << 20

# charset_normalizer lets these pass for Windows-1252: damaged UTF-8, the accents of old Mac and DOS files,
# and a few words of another alphabet.
_UTF8_TEXT = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f|(?:[\xc4-\xef][\x80-\xbf]+){2}")
_OTHER_CODE_PAGE = re.compile(rb"[a-z][\x82\x83\x86-\x8a\x8c\x8e\x9f][a-z]|(?:([\xa1-\xff])(?!\1)){5}")
_NOT_LETTERS = re.compile(r"[ -@‘’“”„«»–—…•€£°±©®™\xa0]+")  # noqa: RUF001
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_STATEFUL_ENCODINGS = ("utf-16", "utf-32", "utf-7", "iso2022", "hz", "cp037", "cp500", "cp1140")
_FIX = "Save it as UTF-8, or name its encoding with the encoding option (such as cp1251 or shift_jis)."


class _DecodeError(UsageError):
    pass


class TextFile:
    """A text file. Call `scan` before reading rows, because it settles the encoding and sets `digest`.

    Without `checks_all`, only the start of the file is looked at before its rows are read.
    """

    def __init__(self, path: Path, start: bytes, encoding: str | None, *, checks_all: bool = True) -> None:
        self.path, self.checks_all = path, checks_all
        self.is_encoding_in_doubt = False
        """Whether the encoding was guessed from a part of the file."""
        self.has_byte_lines = False
        """Whether the byte 0x0A ends its lines, and each decodes by itself."""
        self.digest = ""
        self.notices: list[str] = []
        self._declared = encoding_from_bom(start)
        if encoding and not self._declared:
            self._declared = codecs.lookup(encoding).name
            if self._declared != "utf-8" and _UTF8_TEXT.search(start):
                self.notices.append(f"read as {encoding}, as encoding says, but it looks like UTF-8.")
        # In UTF-16 every other byte of Latin text is zero. charset_normalizer can mistake the byte order.
        even, odd = start[::2].count(0), start[1::2].count(0)
        if not self._declared and max(even, odd) > max(len(start) / 8, 4 * min(even, odd), 2):
            self._declared = "utf-16-le" if odd > even else "utf-16-be"
        self.encoding = self._declared or "utf-8"
        is_binary = len(_CONTROL_BYTE.findall(start)) > max(8, len(start) // 20)
        if is_binary and not self.encoding.startswith(("utf-16", "utf-32", "iso2022")):
            raise UsageError(f"{path} holds binary data, not text. If it is text: {_FIX}")

    @contextmanager
    def open(self, newline: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self.encoding, errors, newline) as text:
            yield text

    @contextmanager
    def open_lines(self, newline: str | None = None, errors: str = "strict") -> Iterator[Iterable[str]]:
        """Yield the lines. One that is too long is refused before all of it is read, if `scan` has not."""
        with self.open(newline, errors) as text:
            yield text if self.checks_all else self._limited_lines(text)

    def _limited_lines(self, text: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 3), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS + 2:
                raise too_long_error(f"{self.path}, line {number}")
            yield line

    def head(self) -> str:
        with self.open(newline="", errors="replace") as text:
            head = text.read(HEAD_CHARACTERS)
        self.has_byte_lines = "\n" in head and not self.encoding.startswith(_STATEFUL_ENCODINGS)
        return head

    def scan(self, *, limit_lines: bool = True) -> None:
        """Read the whole file once, and raise at the first line that does not decode or is too long."""
        if self.digest:
            return
        try:
            self.digest = self._hash_text(limit_lines)
        except _DecodeError:
            if self._declared or not self._is_windows_1252():
                raise
            self.encoding = "cp1252"
            self.is_encoding_in_doubt = not self.checks_all and self._is_long()
            self.notices.append("not UTF-8, so read as Windows-1252. If that is wrong, set encoding.")
            self.digest = self._hash_text(limit_lines)

    def _is_long(self) -> bool:
        return len(list(islice(read_chunks(self.path), 2))) > 1

    def _checked_chunks(self) -> Iterator[bytes]:
        """Yield the bytes that `scan` checks, and then no bytes if those are all of the file."""
        chunks = chain(read_chunks(self.path), [b""])
        return chunks if self.checks_all else islice(chunks, 2)

    def _hash_text(self, limit_lines: bool) -> str:
        decoder = codecs.getincrementaldecoder(self.encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        digest = hashlib.sha256()
        line, line_length = 1, 0
        for chunk in self._checked_chunks():
            state = decoder.getstate()
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                decoder.setstate(state)
                valid_bytes = max(len(chunk) - len(error.object) + error.start, 0)
                before = newlines.decode(decoder.decode(chunk[:valid_bytes]), final=True)
                raise self._decode_error(error.object[error.start], before, line) from None
            except UnicodeError as error:
                raise _DecodeError(f"{self.path} is not {self.encoding.upper()}: {error}. {_FIX}") from None
            digest.update(text.encode(errors="surrogatepass"))
            text = newlines.decode(text)
            first, newline, _ = text.partition("\n")
            line_length += len(first)
            if limit_lines and line_length > MAX_ROW_CHARACTERS:
                raise too_long_error(f"{self.path}, line {line}")
            if newline:
                line += text.count("\n")
                line_length = len(text) - text.rfind("\n") - 1
        return digest.hexdigest()

    def _decode_error(self, byte: int, text_before: str, line: int) -> _DecodeError:
        line += text_before.count("\n")
        context = text_before[-30:].rpartition("\n")[2]
        return _DecodeError(
            f"{self.path}, line {line}: the byte {byte:#04x}{f' after {context!r}' if context else ''} "
            f"is not valid {self.encoding.removesuffix('-sig').upper()}. "
            f"The file is damaged there, or is in another encoding. {_FIX}"
        )

    def _is_windows_1252(self) -> bool:
        """Judge the lines that are not ASCII, which may all come late in a large file."""
        sample = ""
        for chunk in self._checked_chunks():
            if chunk.isascii():
                continue
            text = chunk.decode("cp1252", errors="replace")
            if "\ufffd" in text or _UTF8_TEXT.search(chunk):
                return False
            if len(sample) < HEAD_CHARACTERS:
                sample += " ".join(line for line in dict.fromkeys(text.splitlines()) if not line.isascii())
        words = _NOT_LETTERS.sub(" ", sample).encode("cp1252")
        return reads_as_windows_1252(words) and not _OTHER_CODE_PAGE.search(words[:2000])
