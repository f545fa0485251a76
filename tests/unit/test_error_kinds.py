"""Which errors count as one kind."""

import pytest

from mqdelay.admin._error_kinds import error_kind


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("LookupError: order 6298 not found", "LookupError: order -7 not found"),
        ("E: no 0b9f6c1e-aaaa-4bbb-8ccc-1d2e3f405162", "E: no deadbeef-1111-4222-8333-abcdefabcdef"),
        ("E: cannot mail ann@example.com.", "E: cannot mail b.o+b@shop.example."),
        ("E: no user 'ann'", 'E: no user "O Brien"'),
        ("E: no customer cus_NffrFeUfNVbH", "E: no customer cus_9s6XKzkNRiz8"),
        ("E: missing [1, 2, 3]", "E: missing [4]"),
        ("E: GET https://shop.example/o/7 took 1.5s", "E: GET https://shop.example/o/81 took 30s"),
        ("KeyError: 7", "KeyError: 'order-8'"),
    ],
)
def test_errors_that_differ_in_their_values_are_alike(one, other):
    assert error_kind(one) == error_kind(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("S3Error: no", "EC2Error: no"),
        ("E: order 7 not found", "E: order 7 is paid"),
        ("E: HTTP 404 for order 7", "E: HTTP 503 for order 7"),
        ("OSError: [Errno 2] no", "OSError: [Errno 13] no"),
        ("KeyError: 'total'", "KeyError: 'currency'"),
        ("E: can't pay, won't ship", "E: can't find, won't ship"),
    ],
)
def test_errors_with_different_causes_are_not(one, other):
    assert error_kind(one) != error_kind(other)


def test_a_letters_own_key_is_a_value():
    assert error_kind("E: no user ann", "ann") == "E: no user …"
