"""Lease GPUs from Hostler for the calling process: a script, or a notebook's kernel.

    from hostler_lease import lease_gpus

    lease_gpus(1, name="fine-tune", time=timedelta(hours=2))
    import torch

The lease lasts until the process ends. There is no `with` block, because CUDA keeps
a GPU open until then, and releasing a lease ends its process.
"""

from __future__ import annotations

import http.client
import json
import os
import socket
import sys
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from time import monotonic, sleep
from typing import TypedDict, cast

RESTART_SECONDS = 60.0
MILLISECOND = timedelta(milliseconds=1)


class Lease(TypedDict):
    """The fields of the API's lease that this module uses."""

    id: int
    uid: int
    state: str
    reason: str
    devices: list[str]
    warnings: list[str]
    # The daemon sends this only to the process that has entered the lease.
    environment: dict[str, str | None]


class LeaseError(Exception):
    """`code` is the API's, like "busy" or "impossible", or else "unreachable"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


def lease_gpus(
    count: int = 1,
    *,
    name: str | None = None,
    time: timedelta | None = None,
    wait: timedelta | None = None,
) -> Lease:
    """Wait for GPUs, and make them this process's. Call it before anything uses CUDA.

    Hostler ends the process after `time`. `wait` limits the wait for busy GPUs.
    """
    _call("GET", "ping", patience=0)
    if current := _current_lease():
        if len(current["devices"]) < count:
            why = f"this process is in lease {current['id']}, which has too few GPUs"
            raise LeaseError("conflict", why)
        return current
    if _has_started_gpu_runtime():
        why = "this process has already chosen its GPUs; restart it, and lease first"
        raise LeaseError("conflict", why)

    # The request has no `enter`, so that it can be withdrawn without ending this
    # process. Its key makes it safe to send again after a restart of the daemon.
    request = {
        "resources": {"gpu": count},
        "name": name or Path(sys.argv[0]).name.removeprefix("-c") or "python",
        "time_ms": None if time is None else time // MILLISECOND,
        "wait": wait is None,
        "wait_ms": wait // MILLISECOND if wait else None,
        "key": str(uuid.uuid4()),
    }
    lease = _call("POST", "leases", request)
    route = f"leases/{lease['id']}"
    try:
        _wait_for_grant(lease)
    except BaseException:  # This includes Ctrl-C, and a notebook's "interrupt".
        _withdraw(route)
        raise
    try:
        lease = _call("POST", f"{route}/enter")
    except LeaseError as error:
        if error.code != "unreachable":  # Otherwise this process may have entered.
            _withdraw(route)
        raise

    for variable, value in lease["environment"].items():
        if value is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = value
    for warning in lease["warnings"]:
        print(f"hostler: {warning}", file=sys.stderr)
    return lease


def _current_lease() -> Lease | None:
    """The lease from an earlier call, from `hostler run` or from `hostler reserve`."""
    if number := os.environ.get("HOSTLER_LEASE"):
        try:
            lease = _call("GET", f"leases/{number}")
        except LeaseError as error:
            # A shell keeps the variable after its reservation has ended.
            if error.code not in ("ended", "timed-out", "not-found"):
                raise
        else:
            if lease["state"] == "active" and lease["uid"] == os.geteuid():
                return lease
    return None


def _has_started_gpu_runtime() -> bool:
    """CUDA and ROCm open these devices as they start, and read their variables once."""
    files = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return any(Path(file).name in ("nvidia-uvm", "kfd") for file in files)


def _wait_for_grant(lease: Lease) -> None:
    if lease["state"] == "waiting":
        print(f"hostler: lease {lease['id']} waits: {lease['reason']}", file=sys.stderr)
    while lease["state"] in ("waiting", "preparing"):
        # Each poll also keeps the request from expiring.
        query = f"while={lease['state']}&timeout_ms=10000"
        lease = _call("GET", f"leases/{lease['id']}?{query}")


def _withdraw(route: str) -> None:
    # If this fails, the lease expires by itself, because it has no process.
    with suppress(LeaseError):
        _call("DELETE", route, patience=0)


def _call(
    method: str, route: str, body: object = None, patience: float = RESTART_SECONDS
) -> Lease:
    """Send a request, again and again for `patience` seconds if the daemon is down."""
    path = os.environ.get("HOSTLER_SOCKET", "/run/hostler/hostler.sock")
    content = None if body is None else json.dumps(body)
    deadline = None
    while True:
        try:
            with socket.socket(socket.AF_UNIX) as stream:
                stream.settimeout(30)
                stream.connect(path)
                connection = http.client.HTTPConnection("hostler")
                connection.sock = stream
                connection.request(method, f"/v1/{route}", content)
                response = connection.getresponse()
                answer = json.load(response)
        except (OSError, http.client.HTTPException) as error:
            deadline = deadline or monotonic() + patience
            if monotonic() >= deadline:
                why = f"cannot reach Hostler's daemon at {path}: {error}"
                raise LeaseError("unreachable", why) from error
            sleep(0.2)
        else:
            if response.status >= 400:
                raise LeaseError(answer["code"], answer["error"])
            return cast(Lease, answer)
