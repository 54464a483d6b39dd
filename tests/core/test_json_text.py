"""JSON serialization of results."""

import json

from underglass.cli.output import print_json


def test_non_finite_numbers_are_printed_as_null(capsys):
    print_json({"scores": (1.5, float("inf"), float("nan"))})
    assert json.loads(capsys.readouterr().out) == {"scores": [1.5, None, None]}
