"""A gRPC client that calls the plugin as the engine does, much faster than a run of the CLI."""

import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import grpc  # type: ignore[import-untyped]
from google.protobuf import json_format, struct_pb2  # type: ignore[import-untyped]
from pulumi.runtime.proto import provider_pb2, provider_pb2_grpc

from .process import COMMAND_TIMEOUT
from .programs import format_urn
from .project import require_artifact
from .stack import Json, build_pulumi_environment

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
"""The protocol's sentinel for a value that is not known yet."""
PANIC_MESSAGE = "has a bug"
"""Part of the error that the plugin returns after a panic."""

_SIGNATURE_KEY = "4dabf18193072939515e22adb298388d"


class RequestRejectedError(Exception):
    """An RPC returned an error or validation failures."""

    def __init__(self, message: str, failed_properties: Collection[str] = ()) -> None:
        super().__init__(message)
        self.failed_properties = failed_properties
        """The properties with a validation failure, whose values the engine would print."""


class Plugin:
    """A plugin process that is configured with `uri`, and limited to `max_memory_bytes` of data."""

    def __init__(self, directory: Path, uri: str, max_memory_bytes: int = 2**30) -> None:
        binary = require_artifact("build/bin/pulumi-resource-libvirt", "build")
        # Thread stacks count towards RLIMIT_DATA.
        env = build_pulumi_environment(directory) | {"TOKIO_WORKER_THREADS": "2"}
        self._process = subprocess.Popen(
            ["prlimit", f"--data={max_memory_bytes}", binary],
            stdout=subprocess.PIPE,
            env=env,
            cwd=directory,
        )
        assert self._process.stdout
        address = f"127.0.0.1:{int(self._process.stdout.readline())}"
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        options += [("grpc.max_metadata_size", 2**24)]
        self._channel = grpc.insecure_channel(address, options)
        self._stub = provider_pb2_grpc.ResourceProviderStub(self._channel)
        self._call_rpc("Configure", args={"uri": uri})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        with self._process:
            self._process.kill()

    @staticmethod
    def wrap_secret(value: object) -> Json:
        return {_SIGNATURE_KEY: "1b47061264138c4ac30d75fd1eb44270", "value": value}

    def check_config(self, settings: Json) -> None:
        self._call_rpc("CheckConfig", "CheckRequest", news=settings)

    def check_inputs(self, kind: str, inputs: Json) -> Json:
        """Calls Check, and returns the inputs as the engine would store them."""
        return _decode_properties(
            self._call_rpc("Check", urn=format_urn(kind, "odd"), news=inputs).inputs
        )

    def check_update(self, state: Json, inputs: Json) -> Json:
        """Like `check_inputs`, for the existing resource `state`."""
        stored = {"olds": state["inputs"], "old_outputs": state["outputs"]}
        response = self._call_rpc("Check", urn=state["urn"], news=inputs, **stored)
        return _decode_properties(response.inputs)

    def create_resource(self, kind: str, inputs: Json) -> Json:
        """Calls Check and Create, and returns the resource's state."""
        checked = self.check_inputs(kind, inputs)
        response = self._call_rpc("Create", urn=format_urn(kind, "odd"), properties=checked)
        outputs = _decode_properties(response.properties)
        return {
            "urn": format_urn(kind, "odd"),
            "id": response.id,
            "inputs": checked,
            "outputs": outputs,
        }

    def read_resource(self, state: Json) -> Json:
        """Calls Read, and returns the refreshed inputs."""
        stored = {"inputs": state["inputs"], "properties": state["outputs"]}
        return _decode_properties(
            self._call_rpc("Read", urn=state["urn"], id=state["id"], **stored).inputs
        )

    def get_changed_paths(self, state: Json, inputs: Json) -> list[str]:
        """Calls Diff, and returns the paths of its `detailedDiff`."""
        return list(self.call_diff(state, inputs).detailedDiff)

    def call_diff(self, state: Json, inputs: Json) -> Any:
        """The whole `DiffResponse`."""
        old_and_new = {"old_inputs": state["inputs"], "olds": state["outputs"], "news": inputs}
        return self._call_rpc("Diff", urn=state["urn"], id=state["id"], **old_and_new)

    def delete_resource(self, state: Json) -> None:
        stored = {"old_inputs": state["inputs"], "properties": state["outputs"]}
        self._call_rpc("Delete", urn=state["urn"], id=state["id"], **stored)

    def invoke_function(self, function: str, arguments: Json) -> Json:
        token = f"libvirt:index/{function}:{function}"
        return _decode_properties(
            getattr(self._call_rpc("Invoke", tok=token, args=arguments), "return")
        )

    def _call_rpc(self, method: str, message: str | None = None, /, **fields: Any) -> Any:
        request = getattr(provider_pb2, message or f"{method}Request")(**fields)
        try:
            reply = getattr(self._stub, method)(request, timeout=COMMAND_TIMEOUT)
        except grpc.RpcError as error:
            is_partial = "grpc-status-details-bin" in dict(error.trailing_metadata())
            is_crash = error.code() != grpc.StatusCode.FAILED_PRECONDITION
            if is_partial or is_crash or PANIC_MESSAGE in error.details():
                raise AssertionError(
                    f"{method} crashed or failed partially: {error.details()}"
                ) from error
            raise RequestRejectedError(error.details()) from None
        if failures := getattr(reply, "failures", None):
            lines = (f"{f.property}: {f.reason}" if f.property else f.reason for f in failures)
            raise RequestRejectedError("\n".join(lines), [failure.property for failure in failures])
        return reply


def _decode_properties(properties: struct_pb2.Struct) -> Json:
    """Converts `properties` to JSON values, with secrets unwrapped."""

    def unwrap_secrets(value: Any) -> Any:
        if isinstance(value, list):
            return [unwrap_secrets(item) for item in value]
        if not isinstance(value, dict):
            return value
        if _SIGNATURE_KEY in value:
            return unwrap_secrets(value["value"])
        return {name: unwrap_secrets(field) for name, field in value.items()}

    values: Json = unwrap_secrets(json_format.MessageToDict(properties))
    return values
