"""Stacks of the example projects, configured to boot the lab's guest."""

import shlex
import sys
from pathlib import Path

from .http_server import HttpServer
from .hypervisor import Hypervisor
from .project import LAB_DIRECTORY, require_artifact
from .stack import Stack

SSH_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ops@lab"


def create_example_stack(
    name: str, directory: Path, hypervisor: Hypervisor, server: HttpServer
) -> Stack:
    stack = copy_example(name, directory, hypervisor.uri)
    set_config_values(
        stack, imageUrl=server.image_url, sumsUrl=server.checksum_file_url, sshKey=SSH_KEY
    )
    return stack


def copy_example(name: str, directory: Path, uri: str | None) -> Stack:
    """Copies `examples/<name>`, and links build outputs instead of running `pulumi install`."""
    stack = Stack(directory, uri, example=name)
    if (stack.project / "package.json").exists():
        (stack.project / "node_modules").symlink_to(
            require_artifact("build/node/node_modules", "sdk")
        )
    elif (stack.project / "requirements.txt").exists():
        (stack.project / "venv").symlink_to(require_artifact("build/venv", "sdk"))
    elif (stack.project / "go.mod").exists():
        use_prebuilt_program(stack, require_artifact("build/bin/example-go", "examples"))
    return stack


def set_config_values(stack: Stack, **values: str) -> None:
    pairs = (f"--plaintext={key}={value}" for key, value in values.items())
    stack.run_pulumi("config", "set-all", *pairs)


def use_prebuilt_program(stack: Stack, program: Path) -> None:
    (stack.project / "program").symlink_to(program)
    project_file = stack.project / "Pulumi.yaml"
    project_file.write_text(project_file.read_text().replace("runtime: go", "runtime: prebuilt"))
    language_host = Path(
        stack.env["PULUMI_HOME"], "plugins/language-prebuilt-v1.0.0/pulumi-language-prebuilt"
    )
    language_host.parent.mkdir(parents=True)
    command = shlex.join([sys.executable, str(LAB_DIRECTORY / "prebuilt_host.py")])
    language_host.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    language_host.chmod(0o755)
