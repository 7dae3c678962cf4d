"""Says how two keys differ, from their labelled parts."""

import itertools
import re

_ROOM = 150  # Characters, unless the first change alone takes more.


def differences(old: dict[str, str], new: dict[str, str]) -> str:
    """How two sets of labelled parts differ, in words. Parts that changed in the same way are named together."""
    changes: dict[str, list[str]] = {}
    for label in sorted(new | old, key=lambda label: label not in new or label not in old):
        if old.get(label) != new.get(label):
            changes.setdefault(_change(old.get(label), new.get(label)), []).append(label)
    phrases = [
        f"{_some(labels)} {re.sub('^is', 'are', change) if labels[1:] else change}"
        for change, labels in changes.items()
    ]
    shown = max(sum(length <= _ROOM for length in itertools.accumulate(len(phrase) + 2 for phrase in phrases)), 1)
    return "; ".join(phrases[:shown]) + f"; and {len(phrases) - shown} more" * (len(phrases) > shown)


def _some(labels: list[str]) -> str:
    if len(labels) > 3:
        return f"{labels[0]}, {labels[1]} and {len(labels) - 2} more"
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))


def contrast(here: dict[str, str], there: dict[str, str]) -> str:
    """How another machine differs from this one, in words."""
    unequal = {label: (there.get(label, "unknown"), ours) for label, ours in here.items() if there.get(label) != ours}
    return "; ".join(
        f"{label} is not the same" if _is_digest(ours) else f"{label} is {theirs} there and {ours} here"
        for label, (theirs, ours) in unequal.items()
    )


def _is_digest(value: str) -> bool:
    return len(value) == 32 and value.isalnum()


def _change(old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return "is new" if old is None else "is gone"
    if new.startswith(f"{old} committed"):
        return f"is now{new.removeprefix(old)}"
    if old.startswith(f"{new} committed"):
        return f"is no longer{old.removeprefix(new)}"
    return "changed" if _is_digest(old) or _is_digest(new) else f"changed from {old} to {new}"
