"""If the plugin is not installed, Pulumi must not download its deprecated `libvirt` plugin."""

import json
import re
import shlex
import shutil

import pytest

from lab import run_command
from lab.examples import create_example_stack
from lab.programs import declare_isolated_network, deploy_program
from lab.project import PROJECT_ROOT, require_artifact

SCHEMA = json.loads((PROJECT_ROOT / "schema.json").read_text())
VERSION = SCHEMA["version"]
UNPINNED_PLUGIN_WARNING = "deprecated"


def uninstall_plugin(stack, server):
    """Removes the plugin and enables automatic downloads, all redirected to `server`."""
    shutil.rmtree(f"{stack.env['PULUMI_HOME']}/plugins/resource-libvirt-v{VERSION}")
    del stack.env["PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"]
    url_override = f"^{re.escape(SCHEMA['pluginDownloadURL'])}$={server.get_url('ours')}"
    stack.env["PULUMI_PLUGIN_DOWNLOAD_URL_OVERRIDES"] = (
        f"{url_override},.*={server.get_url('theirs')}"
    )
    for name in "http_proxy", "https_proxy":
        stack.env |= dict.fromkeys((name, name.upper()), server.get_url(""))


def get_requested_releases(stack, server, *command):
    """Returns the (publisher, version) pairs of the releases that `command` requests."""
    server.requests.clear()
    output = stack.run_pulumi(*command, fails=True)
    archive_pattern = r"/(\w+)/pulumi-resource-libvirt-v([\d.]+)-linux-\w+\.tar\.gz"
    requested_releases = {
        re.fullmatch(archive_pattern, request.path).groups() for request in server.requests
    }
    # Without `repository`, Pulumi rejects the download URL's scheme and sends no request.
    if re.search('scheme: "?unpublished', output):
        requested_releases |= {
            ("ours", version) for version in re.findall(r"plugin: libvirt-([\d.]+)", output)
        }
    return requested_releases


@pytest.mark.parametrize("language", ["typescript", "python", "go", "yaml"])
def test_program_requests_this_providers_release(language, hypervisor, server, tmp_path):
    stack = create_example_stack(language, tmp_path, hypervisor, server)
    uninstall_plugin(stack, server)
    assert get_requested_releases(stack, server, "preview") == {("ours", VERSION)}


def test_all_commands_request_this_providers_release_after_package_add(stack, hypervisor, server):
    output = deploy_program(stack, {"net": declare_isolated_network()})
    assert UNPINNED_PLUGIN_WARNING in output
    command_match = re.search(r"Run `pulumi (package add [^`]+)`", output)
    stack.run_pulumi(*shlex.split(command_match[1]))
    assert UNPINNED_PLUGIN_WARNING not in stack.run_up()
    stack.assert_clean()
    uninstall_plugin(stack, server)
    pool = ("libvirt:index/pool:Pool", "pool", "default")
    for command in ("install",), ("import", "--yes", *pool):
        assert get_requested_releases(stack, server, *command) == {("ours", VERSION)}

    shutil.rmtree(stack.project / "sdks")
    stack.write_program({})
    assert get_requested_releases(stack, server, "destroy", "--yes") == {("ours", VERSION)}


def test_discovered_import_file_requests_this_providers_release(stack, hypervisor, server):
    plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build")
    (stack.project / "all.json").write_text(run_command(plugin, "discover", hypervisor.uri))
    uninstall_plugin(stack, server)
    assert get_requested_releases(stack, server, "import", "--yes", "--file", "all.json") == {
        ("ours", VERSION)
    }


def test_unpinned_project_requests_this_version_from_default_source(stack, server):
    deploy_program(stack, {"net": declare_isolated_network()})
    uninstall_plugin(stack, server)
    # The deprecated provider's last version is 0.5.4, so the requested release does not exist.
    assert get_requested_releases(stack, server, "destroy", "--yes") == {("theirs", VERSION)}
