"""The `pehchan console` and `pehchan staff` commands."""

import getpass
import sys
from typing import Annotated, Literal

import typer

from agent.cli.calls import TimeOption
from agent.cli.common import (
    ListenOption,
    format_time,
    format_value,
    get_actor,
    open_store,
    print_table,
)
from agent.errors import InputError
from agent.policy.roles import CAN_LISTEN_BY_CHOICE, Role

RoleName = Annotated[
    Literal["verdict", "desk", "watch", "verify", "manage", "audit", "admin"],
    typer.Option("--role", case_sensitive=False),
]
ListenFlag = Annotated[
    bool | None,
    typer.Option("--listen/--no-listen", help="Listening to audio. Default: manage and admin may."),
]


def serve_console(listen: ListenOption = None) -> None:
    """Serve the web console, and the API under /v1."""
    from agent import logs
    from agent.web.app import serve_app

    logs.configure_server_logging()
    store = open_store(console_listen=listen)
    with store.acquire_usage_lock():
        serve_app(store)


def _read_password() -> str:
    """Read a password from the terminal or stdin. Other users could read an argument."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    if (password := getpass.getpass()) != getpass.getpass("Again: "):
        raise InputError("the two passwords differ")
    return password


def add_account(name: str, role: RoleName = "watch", can_listen: ListenFlag = None) -> None:
    """Add a person. The password is asked for, or read from standard input."""
    from agent.service import accounts

    accounts.add_account(open_store(), get_actor(), name, Role(role), _read_password(), can_listen)
    print(f"Added, with the role {role}. They must change the password when they first log in.")


def add_api_key(
    name: str,
    role: RoleName = "watch",
    can_listen: ListenFlag = None,
    days: Annotated[int | None, typer.Option(help="Expire after this many days.")] = None,
    networks: Annotated[
        list[str] | None,
        typer.Option("--network", help="Allow only this network, like 10.0.0.0/24. Repeatable."),
    ] = None,
) -> None:
    """Make an API key, and print it once."""
    from agent.service import accounts

    print(
        accounts.add_api_key(
            open_store(), get_actor(), name, Role(role), can_listen, days, networks or ()
        )
    )


def reset_password(name: str) -> None:
    """Reset a person's password, and end their sessions. They must change it when they log in."""
    from agent.service import accounts

    accounts.reset_password(open_store(), get_actor(), name, _read_password())
    print("Password set.")


def reset_totp(name: str) -> None:
    """Remove a person's second factor, and end their sessions. They can then set up a new one."""
    from agent.service import totp

    totp.reset_totp(open_store(), get_actor(), name)
    print("TOTP reset.")


def set_role(name: str, role: RoleName) -> None:
    """Change the role of a person or a key."""
    from agent.service import accounts

    accounts.set_role(open_store(), get_actor(), name, Role(role))
    print(f"The role is now {role}.")


def set_listening(name: str, choice: Literal["allow", "deny", "by_role"]) -> None:
    """Allow or deny listening to audio. With by_role, only manage and admin may listen."""
    from agent.service import accounts

    accounts.set_listening(open_store(), get_actor(), name, CAN_LISTEN_BY_CHOICE[choice])
    print("Permission set.")


def unlock_account(name: str) -> None:
    """Forget a person's wrong passwords, so that they can try again now."""
    from agent.service import accounts

    accounts.unlock_account(open_store(), get_actor(), name)
    print("Unlocked.")


def remove_account(name: str) -> None:
    """Remove a person or a key."""
    from agent.service import accounts

    accounts.remove_account(open_store(), get_actor(), name)
    print("Removed.")


def list_accounts() -> None:
    """List people and keys."""
    from agent.service import accounts

    print_table(
        ("NAME", "ROLE", "KIND", "LISTENS", "TOTP", "EXPIRES", "NETWORKS"),
        [
            (
                a.name,
                a.role,
                a.kind,
                *map(format_value, (a.has_audio_access, a.has_totp, a.expires_at, a.networks)),
            )
            for a in accounts.list_accounts(open_store())
        ],
    )


def show_audit_log(
    speaker: Annotated[str | None, typer.Option(metavar="ID", help="It may be deleted.")] = None,
    by: Annotated[str | None, typer.Option("--actor", metavar="NAME")] = None,
    action: Annotated[str | None, typer.Option(help="Such as invite or delete.")] = None,
    since: TimeOption = None,
    until: TimeOption = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all that match, as CSV.")] = False,
) -> None:
    """Show who did what."""
    from agent.exports import audit_to_csv
    from agent.service import call_history

    store = open_store()
    query = call_history.build_audit_query(
        store, call_history.AuditFilters(speaker, by, action, since, until)
    )
    if as_csv:
        entries = call_history.export_audit(store, get_actor(), query)
        sys.stdout.writelines(audit_to_csv(entries, store.settings.timezone))
        return
    rows = [
        (format_time(e.at), e.actor, e.action, e.speaker_id, e.detail)
        for e in call_history.search_audit(store, query, limit)
    ]
    print_table(("TIME", "WHO", "ACTION", "SPEAKER", "DETAIL"), rows)


COMMANDS = {
    "add": add_account,
    "add-key": add_api_key,
    "password": reset_password,
    "reset-totp": reset_totp,
    "role": set_role,
    "listen": set_listening,
    "unlock": unlock_account,
    "remove": remove_account,
    "list": list_accounts,
    "audit": show_audit_log,
}
