"""Counts the targets that `max_length` and `max_target_length` take from a split."""

from dataclasses import dataclass

from abreast.errors import UsageError
from abreast.options import Settings


@dataclass
class Cuts:
    rows: int = 0
    emptied_rows: int = 0
    """Those that had something to learn from before they were cut, and have nothing after."""
    targets: int = 0
    lost_targets: int = 0
    """A lower bound, since a very long text is not tokenized to its end."""
    longest_answer: int = 0
    option: str = "max_length"
    limit: int = 0

    def add(self, targets: int, kept: int, limit: int, option: str = "max_length") -> bool:
        """Count a row of which `kept` targets are within the limit. Return whether it has lost them all."""
        is_emptied = targets > 0 and not kept
        self.rows += 1
        self.emptied_rows += is_emptied
        self.targets += targets
        self.lost_targets += targets - kept
        if kept < targets:
            self.option, self.limit = option, limit
        return is_emptied

    def add_answer(self, tokens: int) -> None:
        self.longest_answer = max(self.longest_answer, tokens)

    def require_most_kept(self, name: str, settings: Settings) -> None:
        """Refuse to lose most rows. Most targets may be lost only to a limit that the user gave."""
        given = getattr(settings, self.option)
        cause = f"{self.option} {self.limit}" + ("" if given == self.limit else ", the model's limit,")
        if 2 * self.emptied_rows > self.rows and not settings.keep_rows_without_targets:
            room = f"raise {self.option}" if given == self.limit else "use a model with more positions"
            raise UsageError(
                f"{cause} leaves {self.emptied_rows:,} of the {self.rows:,} rows of {name} no targets to "
                f"learn from. Shorten their prompts, or {room}."
            )
        if 2 * self.lost_targets > self.targets and given is None:
            raise UsageError(
                f"{cause} would cut off most targets of {name}. Split the long rows (--line_by_line false "
                "cuts plain text into blocks), or use a model with more positions. To train on their starts "
                f"alone, give --{self.option} {self.limit}."
            )
