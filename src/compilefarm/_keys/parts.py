"""Says how two keys differ, from their labelled parts."""


def differences(old: dict[str, str], new: dict[str, str], most: int = 4) -> str:
    """How two sets of labelled parts differ, in words."""
    changed = [_change(label, old[label], value) for label, value in new.items() if old.get(label, value) != value]
    changed += [f"{label} is new" for label in new if label not in old]
    changed += [f"{label} is gone" for label in old if label not in new]
    return "; ".join(changed[:most]) + (f"; and {len(changed) - most} more" if len(changed) > most else "")


def contrast(here: dict[str, str], there: dict[str, str]) -> str:
    """How another machine differs from this one, in words."""
    unequal = {label: (there.get(label, "unknown"), ours) for label, ours in here.items() if there.get(label) != ours}
    return "; ".join(
        f"{label} is not the same" if _is_digest(ours) else f"{label} is {theirs} there and {ours} here"
        for label, (theirs, ours) in unequal.items()
    )


def _is_digest(value: str) -> bool:
    return len(value) == 32 and value.isalnum()


def _change(label: str, old: str, new: str) -> str:
    return f"{label} changed" if _is_digest(old) or _is_digest(new) else f"{label} changed from {old} to {new}"
