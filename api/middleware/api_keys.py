"""API keys and their roles, from the settings and from key files that are reloaded at run time."""

import hashlib
from enum import IntEnum
from pathlib import Path

from pydantic import SecretStr

from coteach3d.core.errors import BadInputError
from coteach3d.core.settings import Settings, validate_api_key


class Role(IntEnum):
    """Each role has the permissions of all lower roles."""

    ANONYMOUS = 0
    DETECT = 1
    ADMIN = 2


def _hash_key(api_key: str) -> bytes:
    """Hash `api_key`, so that lookup time does not reveal how much of a key is correct."""
    return hashlib.sha256(api_key.encode()).digest()


def _read_key_file(key_file: Path | None) -> list[SecretStr]:
    try:
        lines = map(str.strip, key_file.read_text("utf-8-sig").splitlines() if key_file else ())
        return [validate_api_key(SecretStr(line)) for line in lines if line and line[0] != "#"]
    except (OSError, ValueError) as error:
        raise BadInputError(
            f"the key file is unreadable or invalid: {error}",
            file=str(key_file),
            remedy="Write one key per line, in UTF-8; `openssl rand -hex 24` generates a key.",
        ) from error


class ApiKeys:
    def __init__(self, settings: Settings) -> None:
        self._key_sources = {
            Role.DETECT: (settings.detect_keys, settings.detect_keys_file),
            Role.ADMIN: (settings.admin_keys, settings.admin_keys_file),
        }
        # Fixed at startup, so that emptying a key file revokes its keys but keeps auth enabled.
        self.is_key_required = any(
            keys or key_file for keys, key_file in self._key_sources.values()
        )
        self._last_read_roles: dict[bytes, Role] = {}
        self.reload_keys()

    def reload_keys(self) -> None:
        """Read the key files again.

        Revoke a key only after two reads without it, because a read may see a partial write.
        """
        roles_by_key_hash = {
            _hash_key(api_key.get_secret_value()): role
            for role, (configured_keys, key_file) in self._key_sources.items()
            for api_key in (*configured_keys, *_read_key_file(key_file))
        }
        self._roles_by_key_hash = self._last_read_roles | roles_by_key_hash
        self._last_read_roles = roles_by_key_hash

    def get_role(self, authorization: str) -> Role:
        """Return the role that the value of an Authorization header grants."""
        if not self.is_key_required:
            return Role.ADMIN
        scheme, _, api_key = authorization.partition(" ")
        role = (
            self._roles_by_key_hash.get(_hash_key(api_key.strip()))
            if scheme.lower() == "bearer"
            else None
        )
        return role or Role.ANONYMOUS
