"""Site-wide state: the last trusted time, server heartbeats and calibrated threshold offsets.

Maintenance stores the time every few minutes. A large difference from it means either a long outage
or a wrong clock, so purging stops until an operator confirms the time. Heartbeats are stored here
because the console may run on another host. Offsets are relative to an engine's default threshold.
"""

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.store.inserts import upsert_rows
from agent.store.schema import calibrations, timestamps

_DAY_S = 86400
MAX_DAYS_AHEAD, MAX_DAYS_BEHIND = 7, 1

_SELECT_TRUSTED_TIME = sa.select(timestamps.c.at).where(timestamps.c.name == "clock")


def get_trusted_time(connection: Connection) -> float:
    return float(connection.execute(_SELECT_TRUSTED_TIME).scalar_one())


def set_trusted_time(connection: Connection, now: float) -> None:
    upsert_rows(connection, timestamps, [{"name": "clock", "at": now}])


def check_clock_jump(connection: Connection, now: float) -> str | None:
    """Return an error message if `now` is too far from the last trusted time, or else None."""
    days = (now - get_trusted_time(connection)) / _DAY_S
    if -MAX_DAYS_BEHIND <= days <= MAX_DAYS_AHEAD:
        return None
    direction = "on" if days > 0 else "back"
    return f"the clock has moved {abs(days):.0f} days {direction}, so nothing is being purged"


def write_probe(connection: Connection, now: float) -> None:
    """Write a timestamp to verify that the database is writable."""
    upsert_rows(connection, timestamps, [{"name": "probe", "at": now}])


HEARTBEAT_INTERVAL_S, HEARTBEAT_TIMEOUT_S = 4, 12
_HEARTBEAT_PREFIX = "line "


def write_heartbeat(connection: Connection, server: str, now: float) -> None:
    upsert_rows(connection, timestamps, [{"name": _HEARTBEAT_PREFIX + server, "at": now}])


def delete_heartbeat(connection: Connection, server: str) -> None:
    connection.execute(timestamps.delete().where(timestamps.c.name == _HEARTBEAT_PREFIX + server))


def list_live_servers(connection: Connection, now: float) -> set[str]:
    is_recent = timestamps.c.name.startswith(_HEARTBEAT_PREFIX) & (
        timestamps.c.at > now - HEARTBEAT_TIMEOUT_S
    )
    names = connection.scalars(sa.select(timestamps.c.name).where(is_recent))
    return {name.removeprefix(_HEARTBEAT_PREFIX) for name in names}


_SELECT_OFFSETS = sa.select(calibrations.c.engine, calibrations.c.shift)


def _read_offsets(connection: Connection, version: str) -> dict[str, float]:
    """Return the offsets of every version of the engine that `version` names."""
    prefix = version.partition("-")[0]
    rows = connection.execute(_SELECT_OFFSETS)
    return {row.engine: row.shift for row in rows if row.engine.startswith(prefix)}


def get_threshold_offset(connection: Connection, version: str) -> float:
    """Until `version` is calibrated, it inherits a stricter threshold but never a looser one."""
    offsets = _read_offsets(connection, version)
    return offsets.get(version, max([0.0, *offsets.values()]))


def set_threshold_offset(connection: Connection, version: str, offset: float) -> None:
    upsert_rows(connection, calibrations, [{"engine": version, "shift": offset}])


def is_calibration_outdated(connection: Connection, version: str) -> bool:
    """Return whether another version of this engine is calibrated but `version` is not."""
    offsets = _read_offsets(connection, version)
    return version not in offsets and any(offsets.values())
