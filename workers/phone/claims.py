"""The identities that a session has claimed, and the corrections that it still allows."""

from typing import NamedTuple

import msgspec

from phonoprint.schemas import limits


class TimedClaim(NamedTuple):
    """A claimed identity, and the frame of the call's clock at which it was claimed."""

    name: str
    frame: int


class SessionClaims(msgspec.Struct, array_like=True, gc=False):
    """The distinct claims of a session, in order. It is stored by field position."""

    claims: list[TimedClaim] = []
    index: int = 0  # of the claim under test; the earlier ones ended as `not_enrolled`
    has_identity_changed: bool = False

    @property
    def current(self) -> TimedClaim | None:
        return self.claims[self.index] if self.claims else None

    @property
    def pending(self) -> TimedClaim | None:
        """The claim that must be passed to `apply_pending`, if there is one."""
        if self.has_identity_changed or self.index + 1 >= len(self.claims):
            return None
        return self.claims[self.index + 1]

    def add_claim(self, name: str, frame: int) -> None:
        """Append a claim unless it is a duplicate, or the limit is already exceeded."""
        is_new = all(claim.name != name for claim in self.claims)
        if is_new and len(self.claims) <= limits.MAX_CLAIMS_PER_SESSION:
            self.claims.append(TimedClaim(name, frame))

    def add_first_claim(self, name: str) -> None:
        """Insert the open message's claim before any claim that arrived ahead of it."""
        self.claims = [TimedClaim(name, 0), *(claim for claim in self.claims if claim.name != name)]

    def apply_pending(self, *, is_correction: bool) -> None:
        """Make the pending claim current if it is a permitted correction; else record a change."""
        if is_correction and self.index + 1 < limits.MAX_CLAIMS_PER_SESSION:
            self.index += 1
        else:
            self.has_identity_changed = True
