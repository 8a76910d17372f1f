"""The digest that a header or manifest carries of itself. It finds damage, not forgery."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

DIGEST = "digest"


def _digest(record: Mapping[str, Any], covered: object) -> str:
    others = {key: value for key, value in record.items() if key != DIGEST}
    text = json.dumps([others, covered], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def with_digest(record: Mapping[str, Any], covered: object = None) -> dict[str, Any]:
    """A JSON object with one more key, which holds the digest of the others and of `covered`."""
    return {**record, DIGEST: _digest(record, covered)}


def check_digest(record: Mapping[str, Any], plain_keys: Collection[str], covered: object = None) -> None:
    """Refuse a record that has changed since `with_digest`.

    The format also allows records with no digest. Those have only `plain_keys`, so that a digest whose key
    is damaged cannot pass for a missing one.
    """
    if DIGEST in record:
        if record[DIGEST] != _digest(record, covered):
            raise ValueError("its description does not match its digest: it is damaged; copy it again")
    elif unknown := sorted(record.keys() - set(plain_keys)):
        raise ValueError(f"it has the unknown keys {unknown} and no digest: it is damaged; copy it again")
