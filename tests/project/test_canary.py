"""The canary's record."""

import json


def test_the_canary_has_a_record_of_all_that_it_watches():
    from tests.programs import canary

    recorded = json.loads(canary.RECORD.read_text())["code"]
    assert list(recorded) == canary.WATCHED
    assert "gone" not in recorded.values()
