"""Slides that the administrator has opened to a tenant: those under HISTOAUDIT_ARCHIVE/TENANT."""

import os
from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.gateway_messages import require_relative
from histoaudit.core.places import is_remote
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store


def archive_of(settings: Settings, tenant: str) -> str:
    if not settings.archive:
        raise InputError("This gateway has no archive. Upload the slide.", "no_archive")
    folder = f"{settings.archive.rstrip('/')}/{tenant}"
    return folder if is_remote(folder) else os.path.realpath(folder)


def archived_address(settings: Settings, tenant: str, name: str) -> str:
    address = f"{(folder := archive_of(settings, tenant))}/{require_relative(name)}"
    if not is_remote(address) and not Path(os.path.realpath(address)).is_relative_to(folder):
        raise InputError(f"{name}: is a link that leaves the archive. Upload the slide.", "path_not_allowed")
    return address


def archived_source(store: Store, name: str) -> str:
    """Stands for the slide in keys. It is known even after the file has left the archive."""
    return store.pseudonym("archived", require_relative(name))
