"""The plugin process, as the engine attaches to it or starts it."""

import subprocess
from pathlib import Path

from lab.programs import declare_resource, deploy_program
from lab.project import require_artifact

INITIAL_OBJECTS = {"pool": ["default"]}


def test_attached_plugin_serves_consecutive_runs(stack, hypervisor):
    binary = require_artifact("build/bin/pulumi-resource-libvirt", "build")
    [installed_binary] = Path(stack.env["PULUMI_HOME"]).glob("plugins/*/pulumi-resource-libvirt")
    installed_binary.unlink()
    with subprocess.Popen([binary], stdout=subprocess.PIPE, text=True, env=stack.env) as plugin:
        try:
            stack.env["PULUMI_DEBUG_PROVIDERS"] = f"libvirt:{int(plugin.stdout.readline())}"
            deploy_program(stack, {"disk": declare_resource("Volume", name="disk", size="1MiB")})
            stack.write_program({"disk": declare_resource("Volume", name="disk", size="2MiB")})
            assert "size: live" in stack.run_preview(), "messages reach the engine of this run"
            stack.run_destroy()
            assert hypervisor.list_objects() == INITIAL_OBJECTS
        finally:
            plugin.terminate()
        assert plugin.wait(timeout=60) == 0


def test_engine_logging_flags_are_accepted(stack, hypervisor, tmp_path):
    flags = ("--logflow", "--logtostderr", "-v=3", "--tracing", (tmp_path / "trace").as_uri())
    deploy_program(stack, {"disk": declare_resource("Volume", name="disk", size="1MiB")}, *flags)
    assert hypervisor.list_objects()["volume"] == ["default/disk"]
