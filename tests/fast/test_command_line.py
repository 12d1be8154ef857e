"""The plugin's help, version, schema and usage errors."""

import json
import re

from lab import Process, run_command
from lab.project import require_artifact


def test_cli_help_version_schema_and_usage_errors():
    plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build")
    schema = json.loads(run_command(plugin, "schema"))
    assert run_command(plugin, "--version") == f"pulumi-resource-libvirt {schema['version']}\n"
    commands = re.findall(r"^  ([a-z]+)  ", run_command(plugin, "--help"), re.MULTILINE)
    assert commands == ["doctor", "schema", "discover", "help"]
    assert "`doctor`" in Process(plugin, "docter").wait_for_output(fails=True, timeout=30)
    for command in "doctor", "discover":
        assert "give a URI" in Process(plugin, command, env={}).wait_for_output(fails=True)


def test_exit_skips_library_destructors():
    """They would free memory that libvirt's event loop and the exiting threads still use."""
    plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build")
    process = Process(plugin, "schema", env={"LD_DEBUG": "libs"})
    assert set(
        re.findall(r"calling (init|fini)", process.wait_for_output(include_stderr=True))
    ) == {"init"}
