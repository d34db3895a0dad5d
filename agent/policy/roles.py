"""Roles of staff accounts and API keys."""

from dataclasses import dataclass
from enum import StrEnum

DESK_WINDOW_S = 30 * 60  # Twice the maximum call duration.
CAN_LISTEN_BY_CHOICE = {"by_role": None, "allow": True, "deny": False}


class Role(StrEnum):
    """Each role includes the permissions of the preceding ones, except as `covers` says."""

    VERDICT = "verdict"  # API keys only: for fetching verdicts.
    DESK = "desk"  # It sees only the calls that started within DESK_WINDOW_S.
    WATCH = "watch"
    VERIFY = "verify"  # API keys only: for submitting audio, and nothing else.
    MANAGE = "manage"
    AUDIT = "audit"  # Read-only: what WATCH can see, and the audit trail.
    ADMIN = "admin"

    @property
    def is_key_only(self) -> bool:
        return self in (Role.VERDICT, Role.VERIFY)

    def covers(self, required: Role) -> bool:
        if self is Role.AUDIT:
            return required in (Role.DESK, Role.WATCH, Role.AUDIT)
        if self is Role.VERIFY:  # A verdict would tell it why a caller was rejected.
            return required is Role.VERIFY
        return [*Role].index(self) >= [*Role].index(required)


@dataclass(frozen=True)
class Account:
    name: str
    role: Role
    kind: str  # "password", "sso" or "key"
    must_change: bool = False  # The password was set by another user.
    can_listen: bool | None = None  # If None, the role decides.
    totp_id: str | None = None  # The ID of the stored TOTP secret.
    expires_at: float | None = None  # API keys only.
    networks: tuple[str, ...] = ()  # API keys only. If empty, every address is allowed.

    @property
    def has_totp(self) -> bool:
        return self.totp_id is not None

    @property
    def has_audio_access(self) -> bool:
        """By default `manage` may listen. A role below `watch` never may."""
        if self.can_listen is None:
            return self.role.covers(Role.MANAGE)
        return self.can_listen and self.role.covers(Role.WATCH)

    @property
    def max_call_age_s(self) -> float | None:
        return None if self.role.covers(Role.WATCH) else DESK_WINDOW_S
