"""The licence terms of panel models, weights and exported files.

A file inherits the terms of everything that it was made from. *Stated* licences are those that a user passed with
`--licence`. *Effective* terms are those that apply to a file once the inherited ones are taken into account.
The texts here are stored in files, and are compared literally.
"""

from collections.abc import Iterable, Sequence

RESEARCH_ONLY = (
    "Non-commercial research use only, without warranty. "
    "This also binds everything that is exported, fine-tuned or simulated from these weights or panel models."
)
UNKNOWN_TERMS = (
    "Unknown terms: derived from simulated pairs that do not record their source. "
    "If a shipped Underglass panel simulated them, only non-commercial research use is allowed."
)
_OVERRIDING_TERMS = (RESEARCH_ONLY, UNKNOWN_TERMS)
_FORMER_RESEARCH_ONLY = "Non-commercial research use only; see panels/LICENSE."
"""The wording in the files of earlier releases, which may list a user's licence beside it."""


def resolve_licences(licences: Iterable[str]) -> list[str]:
    """Return the effective terms of a file whose sources have `licences`.

    Research-only and unknown terms override all others. Any others cannot be ranked, and apply together.
    """
    unique_licences = dict.fromkeys(RESEARCH_ONLY if text == _FORMER_RESEARCH_ONLY else text for text in licences)
    return [terms for terms in _OVERRIDING_TERMS if terms in unique_licences] or list(unique_licences)


def select_stated_licences(licences: Iterable[str]) -> list[str]:
    """Return those of `licences` that a user stated."""
    return [text for text in licences if text not in (*_OVERRIDING_TERMS, _FORMER_RESEARCH_ONLY)]


def format_licences(licences: Sequence[str]) -> str:
    """Return the effective `licences` as one statement."""
    if len(licences) > 1 and select_stated_licences(licences):
        return "All of these apply together: " + ", ".join(f'"{text}"' for text in licences) + "."
    return " ".join(licences) or "Not stated."


def describe_stated_scope(stated: Sequence[str], panel_licences: Sequence[str], effective: Sequence[str]) -> str:
    """Return a statement of what a user's licences still cover, or "" if no inherited terms override them.

    Args:
        stated: The licences that the user stated for the calibration.
        panel_licences: The effective terms of the panel model.
        effective: The effective terms of the files in question.
    """
    if set(stated) <= set(effective):
        return ""
    covers_panel_model = set(stated) <= set(panel_licences)
    scope = "the panel model and its calibration pairs" if covers_panel_model else "the author's own images"
    quoted = ", ".join(f'"{text}"' for text in stated)
    return f"Inherited terms take precedence. The stated licence, {quoted}, then covers only {scope}."
