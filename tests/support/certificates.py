"""One authority for a test module, and folders for HISTOAUDIT_TLS_DIR."""

import functools

from histoaudit.core.authority import Authority


class Certificates:
    def __init__(self, folder):
        self.folder, self.authority, self.serials = folder, Authority.create(folder / "authority"), {}
        self.service = folder / "service"
        self.authority.issue_service(self.service)

    @functools.cache  # noqa: B019
    def caller(self, role, tenant="local"):
        out = self.folder / f"{tenant}-{role}"
        self.serials[out] = self.authority.issue_caller(out, out.name, role, tenant)
        return out
