"""Addresses, and which may be used without TLS: those that never leave this machine."""

import ipaddress
from pathlib import Path

from histoaudit.core.errors import InputError


def is_socket(address: str) -> bool:
    return address.startswith("unix:")


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if is_socket(address) or not (host and port.isascii() and port.isdecimal() and int(port) < 65536):
        raise InputError(f"'{address}' is not HOST:PORT, such as 127.0.0.1:50051.", "bad_address")
    return host.strip("[]"), int(port)


def split_addresses(listed: str) -> list[str]:
    return [address.strip() for address in listed.split(",")]


def is_name(address: str) -> bool:
    """Whether it must be looked up, and so may stand for several servers."""
    if is_socket(address):
        return False
    try:
        ipaddress.ip_address(host_and_port(address)[0])
    except ValueError:
        return True
    return False


def is_local(address: str) -> bool:
    if is_socket(address):
        return True
    host, _ = host_and_port(address)
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def require_protected(address: str, tls_dir: Path | None) -> None:
    if not is_local(address) and tls_dir is None:
        raise InputError(
            f"{address} is not a loopback address, so it needs mutual TLS. Set HISTOAUDIT_TLS_DIR to a folder that "
            "'histoaudit certificates' wrote, or use 127.0.0.1:PORT or unix:PATH.",
            "not_loopback",
        )


def cannot_listen(address: str) -> InputError:
    return InputError(f"Cannot listen on {address}. Choose a free port of this machine.", "address_in_use")
