"""`compilefarm doctor`."""

import argparse
import importlib.metadata
import json
import platform
from typing import Any

from .._errors import UsageError, printable, summary
from .._sizes import format_size
from .._storage import eviction
from .._storage.store import Store
from .cache import open_store


def run(options: argparse.Namespace) -> int:
    findings = _examine(open_store(options.cache))
    print(json.dumps(findings) if options.json else "\n".join(map(printable, _lines(findings))))
    return 0 if all(capability["ok"] for capability in findings["capabilities"].values()) else 1


def _examine(store: Store) -> dict[str, Any]:
    try:
        import jax

        jax.devices()
    except Exception as error:
        raise UsageError(f"JAX does not start ({summary(error)}). Check its install and JAX_PLATFORMS.") from error
    from .._fingerprint.target import builds, target
    from .._jax import capabilities
    from .._storage import verdicts

    verdicts.probe(store)
    verdicts.try_the_rules(store)
    reasons = {name: capabilities.why_not(name) for name in capabilities.ALL}
    return {
        "compilefarm": importlib.metadata.version("compilefarm"),
        "python": platform.python_version(),
        "jax": builds()["jax"],
        "jaxlib": builds()["jaxlib"],
        "tested": capabilities.is_tested(),
        "target": None if reasons["program_cache"] else target(),
        "cache": {
            "folder": store.folder,
            "size": sum(file.size for file in eviction.files(store.root)) if store.root else 0,
            "cap": store.cap,
            "problems": list(store.complaints),
        },
        "capabilities": {
            name: {"ok": reason is None, "reason": reason and f"{reason}, so {capabilities.ALL[name].without_it}"}
            for name, reason in reasons.items()
        },
    }


def _lines(findings: dict[str, Any]) -> list[str]:
    cache = findings["cache"]
    sections = {
        "Versions": {name: findings[name] for name in ("compilefarm", "python", "jax", "jaxlib")}
        | {"tested together": "yes" if findings["tested"] else "no"},
        "Target": findings["target"] or {},
        "Cache": {"folder": cache["folder"], "size": f"{format_size(cache['size'])} of {format_size(cache['cap'])}"}
        | ({"problem": " ".join(cache["problems"])} if cache["problems"] else {}),
        "Capabilities": {
            name: "ok" if found["ok"] else f"LOST: {found['reason']}"
            for name, found in findings["capabilities"].items()
        },
    }
    return [line for title, rows in sections.items() for line in (title, *(f"  {k:33}{v}" for k, v in rows.items()))]
