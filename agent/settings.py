"""Settings, by precedence: options, PEHCHAN_* variables, pehchan.toml in the working directory.

On a host where Pehchan is a system service, commands use that service's settings.
"""

import base64
import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from dotenv import dotenv_values
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from agent.errors import InputError
from agent.identifiers import MAX_ID_LENGTH, MIN_ID_LENGTH

CONFIG_FILE = Path("pehchan.toml")
# The working directory, data directory and unit file of deploy/systemd/pehchan@.service.
SYSTEM_CONFIG_DIR, SYSTEM_DATA_DIR = Path("/etc/pehchan"), Path("/var/lib/pehchan")
SYSTEM_UNIT = Path("/etc/systemd/system/pehchan@.service")
_LANGUAGE_CODES = {"urdu": "ur", "english": "en", "punjabi": "pa", "sindhi": "sd", "pashto": "ps"}
_LANGUAGE_CODES |= {"balochi": "bal", "saraiki": "skr", "hindko": "hnd", "brahui": "brh"}
MAX_FILE_BYTES = 1_000_000
MAX_LANGUAGES = 5  # in the language menu


class Address(NamedTuple):
    host: IPv4Address
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: Any) -> Self:
        if isinstance(text, cls):
            return text
        host, _, port = str(text).replace("localhost", "127.0.0.1").rpartition(":")
        with suppress(ValueError):
            if port.isdecimal() and 0 < int(port) < 65536:
                return cls(IPv4Address(host), int(port))
        raise ValueError(f"{text!r} is not an IPv4 address and port, like 127.0.0.1:5060")


def _split_list(value: Any) -> Any:
    return re.findall(r"[^\s,;]+", str(value)) if isinstance(value, str | int) else value


def _split_port_range(value: Any) -> Any:
    return value.split("-") if isinstance(value, str) else value


def _parse_trunk_address(value: Any) -> Address:
    """Accept `10.0.0.5`, `10.0.0.5:5060` and `sip:10.0.0.5:5060`."""
    text = str(value).removeprefix("sip:")
    return Address.parse(text if ":" in text else f"{text}:5060")


def _validate_sip_uri(uri: str) -> str:
    if not re.fullmatch(r"sips?:([\w.+%*-]+@)?[\w.-]+(:\d+)?(;[\w.=-]+)*", uri, re.ASCII):
        raise ValueError("give a SIP address, like sip:desk@10.0.0.5")
    return uri


def _validate_issuer(url: str, info: ValidationInfo) -> str:
    if not re.fullmatch(
        r"(https://[\w.-]+|http://(localhost|127\.0\.0\.1))(:\d+)?(/[^\s?#]*)?", url
    ):
        raise ValueError("give an https URL, like https://login.bank.example/realms/staff")
    if not (info.data.get("oidc_client_id") and info.data.get("oidc_roles")):
        raise ValueError("it also needs oidc_client_id and oidc_roles")
    return url


def _validate_words(words: tuple[str, ...]) -> tuple[str, ...]:
    unique_words = sorted({word.lower() for word in words if word.isalnum()})
    if len(unique_words) != 5 or len(words) != 5:
        raise ValueError("give five different words, of letters and digits")
    return tuple(unique_words)


def _parse_id_pattern(pattern: str) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9#@]{{{MIN_ID_LENGTH},{MAX_ID_LENGTH}}}", pattern):
        raise ValueError(f"{pattern[:40]!r} is not like CIF#####: # is a digit and @ is a letter")
    return pattern.upper()


def _get_default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "pehchan"


def parse_language_code(text: str) -> str:
    """Return the language code for a tag such as `pa` or `en-GB`, or a name such as `Punjabi`."""
    code = re.split("[-_]", text.strip().lower())[0]
    if not re.fullmatch("[a-z]{2,3}", code := _LANGUAGE_CODES.get(code, code)):
        raise ValueError(f"{text[:40]!r} is not a language's code, like ur, en or pa")
    return code


def _parse_pairs(value: Any) -> Any:
    return (
        dict(pair.partition("=")[::2] for pair in _split_list(value))
        if isinstance(value, str)
        else value
    )


def _parse_timezone(name: Any) -> Any:
    try:
        return ZoneInfo(name) if isinstance(name, str) else name
    except KeyError, ValueError, OSError:
        raise ValueError(f"{name[:40]!r} is not a time zone, like Asia/Karachi or UTC") from None


def _to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _parse_path(value: Any) -> Any:
    """Return a path with `~` expanded. Path("") would be the working directory."""
    if not isinstance(value, str | Path):
        return value
    if not str(value).strip():
        raise ValueError("the path is empty: give a path, or remove the setting")
    if "\0" in str(value):
        raise ValueError("the path contains a NUL character")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ValueError(f"{str(value)[:40]!r} starts with an unknown user's ~") from None


def _validate_webhook_url(url: SecretStr) -> SecretStr:
    """Events hold IDs and phone numbers, so they need TLS. No message quotes `url`."""
    with suppress(ValueError):
        parts = urlsplit(url.get_secret_value())
        if (host := parts.hostname) and parts.port != 0:
            if parts.scheme == "https":
                return url
            if parts.scheme == "http" and (host == "localhost" or IPv4Address(host).is_loopback):
                return url
    raise ValueError("give an https:// URL, or an http:// URL on loopback")


def _validate_webhook_secret(secret: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
    if secret is None and not info.data.get("webhook_url"):
        return None
    with suppress(ValueError):
        text = secret.get_secret_value().removeprefix("whsec_") if secret else ""
        if 24 <= len(base64.b64decode(text + "=" * (-len(text) % 4), validate=True)) <= 64:
            return secret
    raise ValueError(
        "give whsec_ and 24 to 64 random bytes in base64, as from `openssl rand -base64 32`"
    )


HostPort = Annotated[Address, NoDecode, BeforeValidator(Address.parse)]
TrunkAddress = Annotated[Address, NoDecode, BeforeValidator(_parse_trunk_address)]
Networks = Annotated[tuple[IPv4Network, ...], NoDecode, BeforeValidator(_split_list)]
SipUri = Annotated[str, AfterValidator(_validate_sip_uri)]
AbsolutePath = Annotated[Path, BeforeValidator(_parse_path), AfterValidator(Path.absolute)]
Language = Annotated[str, AfterValidator(parse_language_code)]
IdLength = Annotated[int, Field(ge=MIN_ID_LENGTH, le=MAX_ID_LENGTH)]
StaffRole = Literal["desk", "watch", "manage", "audit", "admin"]
IdPattern = Annotated[str, AfterValidator(_parse_id_pattern)]
Port = Annotated[int, Field(ge=1024, le=65535)]


class Settings(BaseSettings):
    """The site's configuration. docs/settings.md documents each field."""

    model_config = SettingsConfigDict(
        env_prefix="PEHCHAN_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    data_dir: AbsolutePath = Field(default_factory=_get_default_data_dir)
    key_file: AbsolutePath | None = None
    database_url: SecretStr | None = None
    redis_url: SecretStr | None = None
    keep_days: int = Field(365, ge=1)
    keep_takes_days: int = Field(30, ge=0)

    engine: Annotated[Literal["neural", "paper"], BeforeValidator(_to_lowercase)] = "neural"
    false_accept_rate: float = Field(0.001, ge=1e-6, le=0.05)
    words: Annotated[
        tuple[str, ...], NoDecode, BeforeValidator(_split_list), AfterValidator(_validate_words)
    ] = ("a", "e", "i", "o", "u")
    synthetic_check: bool = True
    pilot: bool = False
    id_lengths: Annotated[tuple[IdLength, ...], NoDecode, BeforeValidator(_split_list)] = ()
    id_patterns: Annotated[tuple[IdPattern, ...], NoDecode, BeforeValidator(_split_list)] = ()
    prompts_dir: AbsolutePath | None = None
    languages: Annotated[
        tuple[Language, ...],
        NoDecode,
        BeforeValidator(_split_list),
        Field(min_length=1, max_length=MAX_LANGUAGES),
    ] = ("ur",)
    dialled_languages: Annotated[dict[str, Language], NoDecode, BeforeValidator(_parse_pairs)] = {}
    number_failures_per_hour: int = Field(10, ge=1)
    host_failures_per_hour: int = Field(1000, ge=1)
    cooling_off_hours: float = Field(0, ge=0, le=720)

    listen: HostPort = Address(IPv4Address("127.0.0.1"), 5060)
    lines: int = Field(4, ge=1, le=1000)
    allowed_hosts: Networks = ()
    trunks: Networks = ()
    require_asserted_identity: bool = False
    fronts: Networks = ()
    media_networks: Networks = ()
    advertised_address: IPv4Address | None = None
    rtp_ports: Annotated[tuple[Port, Port], NoDecode, BeforeValidator(_split_port_range)] = (
        10000,
        19999,
    )
    calls_per_second: int = Field(50, ge=1)
    tls_certificate: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    require_srtp: bool = False
    register_as: SipUri | None = None
    register_password: SecretStr | None = None
    drain_seconds: float = Field(180, ge=0)
    monitor: HostPort | None = None
    sip_python: AbsolutePath | None = None

    callback_trunk: TrunkAddress | None = None
    callback_ring_seconds: float = Field(45, ge=1, le=110)  # Kamailio's fr_inv_timer is 120 s.
    callbacks_per_hour: int = Field(300, ge=1)
    speaker_callbacks_per_hour: int = Field(3, ge=1)

    on_accept: SipUri | None = None
    on_reject: SipUri | None = None
    on_unsure: SipUri | None = None
    on_person: SipUri | None = None
    on_flagged: SipUri | None = None
    on_enrolled: SipUri | None = None
    verdict_minutes: int = Field(30, ge=1, le=1440)

    webhook_url: Annotated[SecretStr, AfterValidator(_validate_webhook_url)] | None = None
    webhook_secret: Annotated[SecretStr | None, AfterValidator(_validate_webhook_secret)] = None

    timezone: Annotated[ZoneInfo, BeforeValidator(_parse_timezone)] = ZoneInfo("Asia/Karachi")
    console_listen: HostPort = Address(IPv4Address("127.0.0.1"), 8080)
    console_certificate: AbsolutePath | None = None
    console_key: AbsolutePath | None = None
    console_proxies: Networks = ()
    require_approval: bool = True

    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_roles: Annotated[dict[str, StaffRole], NoDecode, BeforeValidator(_parse_pairs)] = {}
    oidc_groups_claim: str = "groups"
    oidc_scopes: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_list)] = (
        "profile",
        "email",
    )
    # Its validator reads the fields above it.
    oidc_issuer: Annotated[str, AfterValidator(_validate_issuer)] | None = None

    @property
    def agent_uri(self) -> str | None:
        """The transfer target for a caller who requests a human agent."""
        return self.on_person or self.on_unsure or self.on_reject

    @property
    def callers(self) -> tuple[IPv4Network, ...]:
        """The permitted SIP sources. Includes loopback if bound to it with no allowed_hosts."""
        return (*self.allowed_hosts, *self.trunks, *self.fronts, *self._loopback_networks)

    @property
    def _loopback_networks(self) -> tuple[IPv4Network, ...]:
        is_local_only = self.listen.host.is_loopback and not self.allowed_hosts
        return (IPv4Network("127.0.0.0/8"),) if is_local_only else ()

    def is_host_allowed(self, host: IPv4Address) -> bool:
        return any(host in network for network in self.callers)


def _find_similar_names(name: str, cutoff: float) -> list[str]:
    return difflib.get_close_matches(name.lower(), Settings.model_fields, 1, cutoff)


def _read_config_file(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except RecursionError:
        raise InputError(f"{path} has arrays or tables that are nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    values = {name.lower().replace("-", "_"): value for name, value in values.items()}
    for name in values.keys() - Settings.model_fields.keys():
        raise InputError(
            f"{path} has no setting {name!r}: did you mean {_find_similar_names(name, 0)[0]}?"
        )
    return values


def _extract_variables(environment: Mapping[str, str | None]) -> dict[str, str]:
    return {
        name.lower().removeprefix("pehchan_"): value
        for name, value in environment.items()
        if name.upper().startswith("PEHCHAN_") and value
    }


def _should_use_service_config(data_dir: str | None) -> bool:
    """Return whether the system service is installed and no other site is configured."""
    is_installed = SYSTEM_CONFIG_DIR.is_dir() and (SYSTEM_DATA_DIR.exists() or SYSTEM_UNIT.exists())
    has_local_file = CONFIG_FILE.exists() and Path.cwd() != SYSTEM_CONFIG_DIR.resolve()
    return (
        is_installed and not has_local_file and Path(data_dir or SYSTEM_DATA_DIR) == SYSTEM_DATA_DIR
    )


def _read_service_config() -> dict[str, Any]:
    """Return the systemd unit's settings, so that commands use the service's database."""
    values = _read_config_file(SYSTEM_CONFIG_DIR / CONFIG_FILE) | {"data_dir": str(SYSTEM_DATA_DIR)}
    # systemd reads the secrets as root, and passes them to the service as environment variables.
    if "INVOCATION_ID" not in os.environ or "PEHCHAN_DATA_DIR" not in os.environ:
        values |= _extract_variables(
            dotenv_values(SYSTEM_CONFIG_DIR / "secrets.env", interpolate=False)
        )
    for name, field in Settings.model_fields.items():
        if field.annotation in (Path, AbsolutePath | None) and isinstance(values.get(name), str):
            with suppress(ValueError):  # Settings reports it, with the setting's name
                values[name] = SYSTEM_CONFIG_DIR / _parse_path(values[name])
    return values


def load_settings(**overrides: Any) -> Settings:
    variables = _extract_variables(os.environ)
    # Only a likely typo is an error: Kubernetes, for example, sets its own PEHCHAN_* variables.
    for name in variables.keys() - Settings.model_fields.keys():
        for suggestion in _find_similar_names(name, 0.75):
            raise InputError(
                f"there is no setting PEHCHAN_{name.upper()}: did you mean "
                f"PEHCHAN_{suggestion.upper()}?"
            )
    file_values = (
        _read_service_config()
        if _should_use_service_config(variables.get("data_dir"))
        else _read_config_file(CONFIG_FILE)
    )
    values = {name: value for name, value in file_values.items() if name not in variables}
    values |= {name: value for name, value in overrides.items() if value is not None}
    try:
        return Settings(**values)
    except ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        raise InputError(f"setting {first_error['loc'][0]}: {message}") from None
