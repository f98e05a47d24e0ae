"""Who may call what, and the record of who did."""

import json
import os
from pathlib import Path

from histoaudit.core.calls import Call, Caller, Role
from histoaudit.core.errors import DeniedError, InputError
from histoaudit.core.files import PRIVATE_FILE
from histoaudit.core.operations import now

EITHER: tuple[Role, ...] = ("score", "audit")
# Besides "administer". An operation is seen only by those who may call the method that started it.
ROLES_BY_METHOD: dict[str, tuple[Role, ...]] = {
    "ScoreSlide": ("score",),
    **dict.fromkeys(("ValidateStudy", "StartStudy", "AuditTable"), ("audit",)),
    **dict.fromkeys(("UploadFile", "GetUpload", "FetchResult", "ListModels"), EITHER),
    **dict.fromkeys(("GetOperation", "WaitOperation", "ListOperations", "CancelOperation"), EITHER),
}


def may_call(caller: Caller, method: str) -> bool:
    return caller.role in ("administer", *ROLES_BY_METHOD.get(method, ()))


def require_role(caller: Caller, method: str) -> None:
    if not may_call(caller, method):
        roles = " or ".join((*ROLES_BY_METHOD.get(method, ()), "administer"))
        raise DeniedError(f"{method} needs a certificate with the role {roles}, not {caller.role}.", "wrong_role")


class AccessLog:
    """A line of JSON for each call. The file is opened for each, so that it can be rotated by renaming."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._append("")
        except OSError as error:
            raise InputError(
                f"{path}: cannot be written ({error.strerror}). Change HISTOAUDIT_ACCESS_LOG.", "bad_output"
            ) from None

    def record(self, call: Call, code: str, reason: str) -> None:
        caller = call.caller
        who = {"caller": caller.name, "role": caller.role, "tenant": caller.tenant} if caller.name else {}
        what = {"method": call.method.rpartition("/")[2], **call.notes, "code": code, "reason": reason}
        self._append(json.dumps({"time": now().isoformat(), "request_id": call.request_id, **who, **what}) + "\n")

    def _append(self, text: str) -> None:
        with open(self._path, "a", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE)) as file:
            file.write(text)
