"""Format counts and lists for messages. Standard library only, for the launcher."""

from collections.abc import Sequence

MAX_LISTED_ITEMS = 3


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`: "1 photo", "2 photos"."""
    return f"{count} {noun}" + "s" * (count != 1)


def format_truncated_list(items: Sequence[str]) -> str:
    """Join the first MAX_LISTED_ITEMS of `items`, and count the others: "a, b, c and 2 more"."""
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return ", ".join(items[:MAX_LISTED_ITEMS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
