"""Settings of a process, from COTEACH3D_* environment variables."""

import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import SplitResult, parse_qsl, unquote, unquote_plus, urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, model_validator
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

ENV_PREFIX = "COTEACH3D_"
MIN_API_KEY_LENGTH = 16
DEVICE_NAME_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"
NON_SETTING_NAMES = ("url", "key", "test_data")  # the client's variables, and the tests'
# Kubernetes defines these in each pod, for a Service whose name starts with coteach3d.
SERVICE_LINK_PATTERN = re.compile(rf"{ENV_PREFIX}(\w+_)?(PORT(_\w+)?|SERVICE_\w+)")
LIBRARY_SECRET_VARIABLES = ("PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# urlsplit cannot parse libpq's lists of hosts.
DATABASE_URL_PATTERN = re.compile(
    r"postgres(ql)?://((?P<user>[^:/?#@]*)(:(?P<password>[^/?#@]*))?@)?(?P<location>[^@]*)"
)
URL_SECRET_PATTERNS = (r"://[^:@]*:([^@]*)@", r"[?&]\w*(?:password|secret|_key)=([^&]*)")
BROKER_PATH_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
BROKER_OPTION_PATTERNS = {
    **dict.fromkeys((*BROKER_PATH_OPTIONS, "ssl_password"), ".+"),
    "ssl_cert_reqs": "required|none|CERT_REQUIRED|CERT_NONE",
    "ssl_check_hostname": "true|false",
}


def _split_list(value: Any) -> Any:
    """Split a string `value` on commas and whitespace. Return any other value unchanged."""
    return tuple(value.replace(",", " ").split()) if isinstance(value, str) else value


def _make_url_error(*schemes: str) -> ValueError:
    prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
    return ValueError(
        f"expected a URL that starts with {prefixes}, "
        "with any / ? # @ in its password percent-encoded"
    )


def _parse_url(url: str, *schemes: str) -> SplitResult:
    """Parse `url`, whose scheme must be in `schemes`. Errors omit `url`, to hide its password."""
    try:
        url_parts = urlsplit(url)
        is_valid = url_parts.scheme in schemes and url_parts.port != 0 and url.count("@") <= 1
    except ValueError:
        is_valid = False
    if not is_valid or "@" in url_parts.path + url_parts.query + url_parts.fragment:
        raise _make_url_error(*schemes)
    return url_parts


def parse_database_url(url: str) -> dict[str, str]:
    """Return the libpq options in `url`. Errors omit `url`, to hide its password."""
    from psycopg import ProgrammingError  # embedded mode starts faster without this import
    from psycopg.conninfo import conninfo_to_dict

    if not (match := DATABASE_URL_PATTERN.fullmatch(url)):
        raise _make_url_error("postgresql", "postgres")
    try:
        options = conninfo_to_dict(f"postgresql://{match['location']}")
    except ProgrammingError as error:
        cause = str(error).strip()
        if not cause.startswith("invalid URI query parameter"):
            cause = cause.partition('"')[0].rstrip(": ")  # the quoted text may contain a password
        raise ValueError(f"libpq cannot parse the URL: {cause}") from None
    ports = filter(None, str(options.get("port", "")).split(","))
    if not all(port.isdecimal() and 0 < int(port) < 1 << 16 for port in ports):
        raise ValueError("each port in the URL must be a number from 1 to 65535")
    credentials = {name: unquote(match[name]) for name in ("user", "password") if match[name]}
    return credentials | {name: str(value) for name, value in options.items()}


def _validate_broker_url(url: str) -> None:
    url_parts = _parse_url(url, "redis", "rediss")
    if ";" in url:  # kombu would split the URL there
        raise ValueError("any ; in the URL must be percent-encoded, as %3B")
    for name, value in parse_qsl(url_parts.query, keep_blank_values=True):
        if name not in BROKER_OPTION_PATTERNS:
            raise ValueError(
                f"unknown URL option {name}; expected one of {', '.join(BROKER_OPTION_PATTERNS)}"
            )
        if url_parts.scheme != "rediss":
            raise ValueError(f"the URL option {name} needs a URL that starts with rediss://")
        if not re.fullmatch(pattern := BROKER_OPTION_PATTERNS[name], value):
            raise ValueError(f"the URL option {name} must match {pattern}")
        if name in BROKER_PATH_OPTIONS and not Path(value).is_file():
            raise ValueError(f"the URL option {name} is {value}, which is not a file")


def _make_url_validator(validate_url: Callable[[str], object]) -> AfterValidator:
    def validate_secret_url(url: SecretStr) -> SecretStr:
        validate_url(url.get_secret_value())
        return url

    return AfterValidator(validate_secret_url)


def _find_url_secrets(url: str) -> set[str]:
    """Return the passwords in the user information and the query of `url`, raw and decoded."""
    return {
        decode(secret)
        for pattern in URL_SECRET_PATTERNS
        for secret in re.findall(pattern, url)
        for decode in (str, unquote, unquote_plus)
    }


def _validate_endpoint(url: str) -> str:
    url_parts = _parse_url(url, "http", "https")
    if not url_parts.hostname or url_parts.username or url_parts.path.strip("/") or url_parts.query:
        raise ValueError("the endpoint URL must contain only a scheme, a host and an optional port")
    return url


def validate_api_key(api_key: SecretStr) -> SecretStr:
    key_text = api_key.get_secret_value()
    if len(key_text) < MIN_API_KEY_LENGTH or not all(
        "!" <= character <= "~" for character in key_text
    ):
        raise ValueError(
            f"an API key must have {MIN_API_KEY_LENGTH} or more ASCII characters, with no spaces"
        )
    return api_key


EndpointUrl = Annotated[str, AfterValidator(_validate_endpoint)]
BucketName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")]
ApiKeySecret = Annotated[SecretStr, AfterValidator(validate_api_key)]
ApiKeySecrets = Annotated[tuple[ApiKeySecret, ...], NoDecode, BeforeValidator(_split_list)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, frozen=True, env_ignore_empty=True, hide_input_in_errors=True
    )

    data_dir: Path = Path("coteach3d-data")
    database_url: Annotated[SecretStr, _make_url_validator(parse_database_url)] | None = None
    broker_url: Annotated[SecretStr, _make_url_validator(_validate_broker_url)] | None = None
    s3_endpoint: EndpointUrl | None = None
    s3_public_endpoint: EndpointUrl | None = None  # as callers reach it, for presigned URLs
    s3_region: str | None = None  # by default, that of the endpoint or of the bucket
    s3_bucket: BucketName = "coteach3d"
    s3_source_buckets: Annotated[
        tuple[BucketName, ...], NoDecode, BeforeValidator(_split_list)
    ] = ()
    s3_access_key: SecretStr | None = None
    s3_secret_key: SecretStr | None = None
    s3_session_token: SecretStr | None = None  # for temporary keys

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    admin_keys: ApiKeySecrets = ()
    detect_keys: ApiKeySecrets = ()
    admin_keys_file: Path | None = None
    detect_keys_file: Path | None = None
    log_format: Literal["auto", "json", "text"] = "auto"

    device: str = Field("auto", pattern=DEVICE_NAME_PATTERN)
    kernels: Literal["auto", "plain", "pointnet2_ops"] = "auto"
    training_processes: int = Field(1, ge=1, le=64)  # data-parallel processes, one per GPU
    image_model: str = "google/owlvit-base-patch32"  # hub name or directory, for supervision=2d
    max_detections: int = Field(128, ge=1)  # requests in flight; more are rejected
    # For this process and its children; by default, the container's limit or the free memory.
    memory_limit: Annotated[ByteSize, Field(ge=1 << 29)] | None = None
    stall_timeout_seconds: float = Field(
        60, gt=0
    )  # a connection that makes no progress is then closed

    poll_seconds: float = Field(0.5, gt=0)  # between polls of the jobs and the active version
    inbox_seconds: float = Field(5, gt=0)  # between listings of the inbox
    lease_seconds: float = Field(15, gt=0)  # a job is requeued if its lease is not renewed in time
    checkpoint_seconds: float = Field(10, ge=0)
    max_attempts: int = Field(5, ge=1)  # consecutive interruptions without a checkpoint

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_variables(cls, values: Any) -> Any:
        """Reject unknown variables, which pydantic-settings ignores even with extra="forbid"."""
        if cause := describe_unknown_variables():
            raise PydanticCustomError("unknown_variable", "{cause}", {"cause": cause})
        return values

    @model_validator(mode="after")
    def _validate_storage_settings(self) -> Self:
        if self.database_url and not self.s3_endpoint:
            raise ValueError(
                "DATABASE_URL needs S3_ENDPOINT: a shared database needs a shared store"
            )
        if bool(self.s3_access_key) != bool(self.s3_secret_key):
            raise ValueError("S3_ACCESS_KEY and S3_SECRET_KEY must be set together")
        if self.s3_session_token and not self.s3_access_key:
            raise ValueError("S3_SESSION_TOKEN needs S3_ACCESS_KEY and S3_SECRET_KEY")
        return self

    def get_secrets(self) -> set[str]:
        """Return the passwords and keys that must be redacted from logs."""
        urls = (url.get_secret_value() for url in (self.database_url, self.broker_url) if url)
        passwords = (secret for url in urls for secret in _find_url_secrets(url))
        s3_secrets = (self.s3_secret_key, self.s3_session_token)
        secret_keys = filter(None, (*s3_secrets, *self.admin_keys, *self.detect_keys))
        key_values = (key.get_secret_value() for key in secret_keys)
        variable_values = (os.getenv(name, "") for name in LIBRARY_SECRET_VARIABLES)
        secrets = {*passwords, *key_values, *variable_values}
        return secrets - {""}

    def to_embedded_mode(self, data_directory: Path) -> "Settings":
        """Return a copy that uses SQLite and local files in `data_directory`, and no broker."""
        server_urls = dict.fromkeys(("database_url", "broker_url", "s3_endpoint"))
        return self.model_copy(update={"data_dir": data_directory, **server_urls})

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables that reproduce these settings in a child process."""

        def format_value(value: object) -> str:
            if isinstance(value, tuple):
                return ",".join(map(format_value, value))
            if isinstance(value, SecretStr):
                return value.get_secret_value()
            return "" if value is None else str(value)

        return {ENV_PREFIX + name.upper(): format_value(value) for name, value in self}


def describe_unknown_variables() -> str:
    """Name each unknown, non-empty COTEACH3D_* variable and its nearest name, without values."""
    valid_names = [
        ENV_PREFIX + name.upper() for name in (*Settings.model_fields, *NON_SETTING_NAMES)
    ]
    causes = []
    for variable_name, value in sorted(os.environ.items()):
        name = variable_name.upper()  # settings are case-insensitive
        is_known = name in valid_names or SERVICE_LINK_PATTERN.fullmatch(name)
        if value and name.startswith(ENV_PREFIX) and not is_known:
            (nearest_name,) = get_close_matches(name, valid_names, n=1, cutoff=0)
            causes.append(f"unknown variable {variable_name}; the nearest name is {nearest_name}")
    return "; ".join(causes)
