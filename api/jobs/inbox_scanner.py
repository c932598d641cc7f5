"""Finds the inbox's manifests with a bounded number of S3 requests per scan."""

import re
from contextlib import suppress
from itertools import islice

from coteach3d.core.errors import StorageError
from coteach3d.core.registry.storage.sources import MANIFEST_FILENAME, DatasetSources, ObjectEntry

INBOX_PREFIX = "inbox/"
MANIFEST_KEY_PATTERN = re.compile(f"{INBOX_PREFIX}[^/]*/{re.escape(MANIFEST_FILENAME)}")
PAGE_SIZE = 1000  # keys in the response to one LIST request
# HEAD requests per scan of a large inbox, for each group of directories.
MAX_PENDING_CHECKS = 8  # those without a manifest, in rotation
MAX_NEWEST_CHECKS = 4  # those with the newest manifests, which are the likeliest to be corrected
MAX_FINISHED_CHECKS = 12  # all those with a manifest, in rotation


class InboxScanner:
    """Lists a small inbox whole. In a large one, lists the directories and checks some of them.

    S3 cannot list by suffix or by date, so the delay before a replaced manifest is noticed in an
    old directory of a large inbox grows with the number of directories.
    """

    def __init__(self, sources: DatasetSources) -> None:
        self._sources = sources
        self._bucket = sources.s3.service_bucket
        self._is_large = False
        self._manifests_by_key: dict[str, ObjectEntry | None] = {}  # least recently checked first

    def scan_manifests(self) -> list[ObjectEntry]:
        """Return the last known state of each manifest."""
        if not self._is_large:
            listing = self._sources.list_entries(self._bucket, INBOX_PREFIX, recursive=True)
            entries = list(islice(listing, PAGE_SIZE))
            if len(entries) < PAGE_SIZE:
                return [entry for entry in entries if MANIFEST_KEY_PATTERN.fullmatch(entry.key)]
            self._is_large = True
        self._scan_directories()
        return [manifest for manifest in self._manifests_by_key.values() if manifest]

    def _scan_directories(self) -> None:
        listing = self._sources.s3.list_objects(self._bucket, INBOX_PREFIX, recursive=False)
        keys = {
            f"{entry.object_name}{MANIFEST_FILENAME}"
            for entry in listing
            if entry.is_dir and entry.object_name != INBOX_PREFIX
        }
        for deleted_key in self._manifests_by_key.keys() - keys:
            del self._manifests_by_key[deleted_key]
        for key in self._select_keys_to_check():
            manifest = self._refresh_manifest(key)
            del self._manifests_by_key[key]
            self._manifests_by_key[key] = manifest
        for new_key in sorted(keys - self._manifests_by_key.keys()):
            self._manifests_by_key[new_key] = self._sources.find_entry(self._bucket, new_key)

    def _select_keys_to_check(self) -> list[str]:
        pending_keys = [key for key, manifest in self._manifests_by_key.items() if not manifest]
        manifests = [manifest for manifest in self._manifests_by_key.values() if manifest]
        newest_manifests = sorted(manifests, key=lambda entry: entry.modified_at, reverse=True)
        selected_manifests = manifests[:MAX_FINISHED_CHECKS] + newest_manifests[:MAX_NEWEST_CHECKS]
        finished_keys = dict.fromkeys(manifest.key for manifest in selected_manifests)
        return [*pending_keys[:MAX_PENDING_CHECKS], *finished_keys]

    def _refresh_manifest(self, key: str) -> ObjectEntry | None:
        """Return the current entry of `key`. LIST costs more than HEAD, so it follows a change."""
        manifest = self._manifests_by_key[key]
        # HEAD fails for an unreadable object or an invalid key, which must not end the scan.
        with suppress(StorageError, ValueError):
            metadata = self._sources.s3.stat_object(self._bucket, key)
            if metadata is None:
                return None
            if (
                manifest
                and manifest.etag == metadata.etag
                and manifest.modified_at.replace(microsecond=0) == metadata.last_modified
            ):
                return manifest
        return self._sources.find_entry(self._bucket, key)
