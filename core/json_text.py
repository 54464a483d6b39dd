"""JSON serialization of result objects, which may hold paths and non-finite numbers."""

import json
import math

import msgspec


def format_json(value: object) -> str:
    """Return `value` as indented ASCII JSON.

    NaN and infinity, which JSON lacks, become null. A byte of a file name that is not UTF-8 is escaped as the
    surrogate that `os.fsdecode` maps it to.

    Args:
        value: Dataclasses, structs, containers and scalars. Any other object, such as a path, is written as its `str`.
    """
    builtins = msgspec.to_builtins(value, enc_hook=str)
    # msgspec's own encoder rejects surrogates.
    return json.dumps(_replace_non_finite(builtins), indent=2)


def _replace_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _replace_non_finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
