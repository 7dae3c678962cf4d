"""Says how two keys differ, from their labelled parts."""


def differences(old: dict[str, str], new: dict[str, str], most: int = 4) -> str:
    """How two sets of labelled parts differ, in words."""
    changed = [_change(label, old[label], value) for label, value in new.items() if old.get(label, value) != value]
    changed += [f"{label} is new" for label in new if label not in old]
    changed += [f"{label} is gone" for label in old if label not in new]
    return "; ".join(changed[:most]) + (f"; and {len(changed) - most} more" if len(changed) > most else "")


def _change(label: str, old: str, new: str) -> str:
    is_digest = any(len(value) == 32 and value.isalnum() for value in (old, new))
    return f"{label} changed" if is_digest else f"{label} changed from {old} to {new}"
