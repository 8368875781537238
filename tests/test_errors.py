import copy

import pytest

from phonoprint import errors


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.BadFile("a.wav", "truncated", 3), "a.wav:3: truncated"),
        (errors.BadFile("a.wav", "truncated"), "a.wav: truncated"),
        (errors.EnrolmentRefused("opted_out", "no consent"), "no consent"),
        (errors.BadInput("invalid"), "invalid"),
    ],
)
def test_errors_can_cross_a_process_boundary(error, message):
    restored = copy.copy(error)  # by `__reduce__`, as a process pool does
    assert (type(restored), str(restored), vars(restored)) == (type(error), message, vars(error))
