"""Starting Ray without joining a stranger's cluster, and finding this node's address in ours."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError, require
from ..patching import replaced
from .channel import LOOPBACK
from .process import Child, ChildError

logger = logging.getLogger("torchrl_vllm")
_private: set[str] = set()
_CLIENT_ATTEMPTS = 4
_PATIENCE_SECONDS = 5.0  # Before a wait is worth a word.


def node_address() -> str:
    """Where the rest of this process's Ray cluster can reach it; loopback outside Ray."""
    ray = sys.modules.get("ray")
    return ray.util.get_node_ip_address() if ray is not None and ray.is_initialized() else LOOPBACK


def start_ray(address: str | None = None, **options: Any) -> bool:
    """Join the cluster at ``address``, or start a private one on loopback. False if Ray was already up."""
    require("ray", "ray")
    if address is None and "ray" not in sys.modules:
        # Read on import. Without it Ray swaps a loopback address for the machine's public one.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    if ray.is_initialized():
        return False
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address is not None:
        _check_reachable(address)
        _join(address, {key: value for key, value in options.items() if key != "num_cpus"})
        return True
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    if "RAY_AUTH_TOKEN_PATH" not in os.environ and not os.path.exists(
        os.path.expanduser("~/.ray/auth_token")
    ):
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Or Ray would write one there.
    folder = tempfile.mkdtemp(prefix="trv-ray-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(ray.shutdown)  # Runs first.
    # Without a dashboard, this process of Ray's only gathers usage statistics. It asks the metadata addresses
    # of three clouds even when they are switched off, and Ray has no setting that leaves it out.
    with replaced(ray._private.node.Node, "start_api_server", lambda *_, **__: None):
        ray.init(
            address="local", _node_ip_address=LOOPBACK, _temp_dir=folder, include_dashboard=False, **options
        )
    _private.add(ray.get_runtime_context().gcs_address)
    return True


def _join(address: str, options: Mapping[str, object]) -> None:
    """Ray Client's server forks for each client, and now and then gRPC ends that child at once."""
    import ray

    for _ in range(_CLIENT_ATTEMPTS):
        try:
            ray.init(address=address, **options)
            return
        except ConnectionAbortedError as error:
            reason = str(error).strip().splitlines()[-1]
            ray.shutdown()
    raise ConfigError(
        f"The Ray Client server at {address} could not start a session ({reason}). "
        "See ray_client_server*.err in its logs, or give the cluster's own address."
    )


def is_private() -> bool:
    """Whether this is a Ray that we started, which no node will ever join."""
    import ray

    return not ray.util.client.ray.is_connected() and ray.get_runtime_context().gcs_address in _private


def nodes_alive() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def resolve(address: str) -> str:
    """With ``ray://`` in front, if it is a Ray Client server that listens there. Only that knows this method."""
    if address == "auto" or "://" in address or importlib.util.find_spec("grpc") is None:
        return address
    _check_reachable(address)
    import grpc
    from ray.core.generated import ray_client_pb2 as messages

    ping = messages.ClusterInfoRequest(type=messages.ClusterInfoType.PING)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/ray.rpc.RayletDriver/ClusterInfo")(ping.SerializeToString(), timeout=5)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAVAILABLE):
                return address
    return f"ray://{address}"


@contextlib.contextmanager
def reserved(
    bundles: list[dict[str, float]],
    strategy: str,
    what: str,
    timeout: float,
    error: type[Exception] = ConfigError,
) -> Iterator[Any]:
    """A placement group. Asking for it is what makes an autoscaler start nodes, so nothing is counted first."""
    import ray

    group = ray.util.placement_group(bundles, strategy)
    try:
        began = time.monotonic()
        while not group.wait(max(0.1, min(_PATIENCE_SECONDS, began + timeout - time.monotonic()))):
            free = describe(ray.available_resources())
            if time.monotonic() >= began + timeout:
                raise error(
                    f"Ray did not provide {what} within {timeout:g} s. Free now: {free}. "
                    "Add nodes, ask for less, or allow more time."
                )
            logger.warning("Waiting up to %g s for Ray to provide %s. Free now: %s.", timeout, what, free)
            group.wait(max(0.1, min(60, began + timeout - time.monotonic())))
        yield group
    finally:
        if ray.is_initialized():
            ray.util.remove_placement_group(group)


def describe(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}s" for name in ("CPU", "GPU"))


Launch = Callable[[], Child]


class _ChildActor:
    """Holds the child's resources. The child ends with it."""

    def start(self, launch: Launch, timeout: float) -> tuple[Any, int, Path]:
        self._child = launch()
        self._value = self._child.ready(timeout)
        return self._value, self._child.pid, self._child.log_path

    def address(self) -> str:
        """For those who find the actor by its name."""
        return self._value

    def state(self) -> tuple[int | None, str]:
        return self._child.exit_code, "" if self._child.alive else self._child.log_tail()

    def post_mortem(self) -> str:
        return self._child.post_mortem()

    def stop(self) -> None:
        self._child.close()


class RayChild:
    """A :class:`Child` on whichever node Ray chooses.

    Args:
        launch: Starts it, on that node.
        **placement: Ray's options for the actor.
    """

    def __init__(self, launch: Launch, **placement: object) -> None:
        import ray

        self._actor = ray.remote(_ChildActor).options(**{"num_cpus": 1, **placement}).remote()
        self._launch = launch

    def ready(self, timeout: float) -> Any:
        import ray

        try:
            starting = self._actor.start.remote(self._launch, timeout)
            value, self.pid, self.log_path = ray.get(starting, timeout=timeout + 60)
        except ray.exceptions.RayError as error:
            raise ChildError(str(getattr(error, "cause", error))) from None
        return value

    def _state(self) -> tuple[int | None, str]:
        import ray

        try:
            return ray.get(self._actor.state.remote(), timeout=120)
        except ray.exceptions.RayError as error:
            return -1, str(error)

    @property
    def exit_code(self) -> int | None:
        return self._state()[0]

    @property
    def alive(self) -> bool:
        return self.exit_code is None

    def log_tail(self) -> str:
        return self._state()[1]

    def post_mortem(self) -> str:
        import ray

        try:
            return ray.get(self._actor.post_mortem.remote(), timeout=5) if ray.is_initialized() else ""
        except ray.exceptions.RayError as error:
            return f"Its Ray actor does not answer: {str(error).splitlines()[0]}"

    def close(self) -> None:
        import ray

        if ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self._actor.stop.remote(), timeout=30)
            ray.kill(self._actor)


def _check_reachable(address: str) -> None:
    """Ray itself retries a dead address for minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"No Ray cluster answers at {address} ({error}). Give the HOST:PORT that `ray start --head` "
            "printed, or leave the address out to use this machine alone."
        ) from None
