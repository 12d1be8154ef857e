"""Each installation method, from an empty PULUMI_HOME to `pulumi up`. Needs `make installed`."""

import json
import re
import shlex
import shutil
import sys
import tarfile

import pytest

from lab import Stack, run_command
from lab.examples import SSH_KEY, set_config_values, use_prebuilt_program
from lab.messages import WARNING_LABEL
from lab.project import PROJECT_ROOT, require_artifact

pytestmark = pytest.mark.slow

PLUGIN = "pulumi-resource-libvirt"
SCHEMA = json.loads((PROJECT_ROOT / "schema.json").read_text())
VERSION = SCHEMA["version"]


def find_release_file(pattern):
    (path,) = require_artifact("build/dist", "installed").glob(pattern)
    return path


def find_plugin_archive():
    return find_release_file(f"{PLUGIN}-v{VERSION}-linux-*.tar.gz")


def create_fresh_stack(directory, hypervisor, example=None):
    return Stack(
        directory, hypervisor.uri, example=example, home=directory / "empty-home", is_tuned=False
    )


def install_plugin(stack, file):
    stack.run_pulumi("plugin", "install", "resource", "libvirt", VERSION, "--file", file)


def boot_example(stack, hypervisor, server):
    before = hypervisor.list_objects()
    set_config_values(
        stack, imageUrl=server.image_url, sumsUrl=server.checksum_file_url, sshKey=SSH_KEY
    )
    assert WARNING_LABEL not in stack.run_up()
    assert SSH_KEY in hypervisor.get_guest_report(stack.get_outputs()["ip"])["cidata"]["user-data"]
    (provider,) = [
        r for r in stack.export_state()["resources"] if r["type"] == "pulumi:providers:libvirt"
    ]
    assert provider["inputs"]["version"] == VERSION
    assert provider["inputs"]["__internal"]["pluginDownloadURL"] == SCHEMA["pluginDownloadURL"]
    stack.assert_clean()
    stack.run_destroy()
    assert hypervisor.list_objects() == before


def test_checksums_cover_every_file():
    directory = find_plugin_archive().parent
    checked = run_command(
        "sha256sum", "--check", "--strict", "SHA256SUMS", cwd=directory
    ).splitlines()
    assert len(checked) == len(list(directory.iterdir())) - 1 == 4


def test_archive_documents_required_libraries_and_licenses(tmp_path):
    with tarfile.open(find_plugin_archive()) as archive:
        archive.extractall(tmp_path, filter="data")
    headers, readme = (
        run_command("objdump", "-p", tmp_path / PLUGIN),
        (tmp_path / "README.md").read_text(),
    )

    libraries = set(re.findall(r"NEEDED +(lib\w+)", headers))
    assert libraries <= {"libvirt", "libc", "libm", "libgcc_s"}
    for library, readme_pattern in (
        ("LIBVIRT", r"client library, (\d+)\.(\d+)"),
        ("GLIBC", r"glibc (\d+)\.(\d+)"),
    ):
        required_version = max(
            (int(major), int(minor))
            for major, minor in re.findall(rf"{library}_(\d+)\.(\d+)", headers)
        )
        assert required_version == tuple(map(int, re.search(readme_pattern, readme).groups()))
    assert "Apache License" in (tmp_path / "LICENSE").read_text()
    notices = (tmp_path / "THIRD-PARTY-NOTICES").read_text()
    assert re.search(r"^virt [\d.]+: LGPL", notices, re.MULTILINE)
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in notices


def test_npm_tarball_installs_and_deploys_example(hypervisor, server, tmp_path):
    stack = create_fresh_stack(tmp_path, hypervisor, "typescript")
    install_plugin(stack, find_plugin_archive())
    # Pulumi's libraries are preinstalled, as in any project, so npm needs no registry.
    for file in "package.json", "package-lock.json":
        shutil.copy(PROJECT_ROOT / "tools/node" / file, stack.project)
    run_command("cp", "-a", require_artifact("build/node/node_modules", "sdk"), stack.project)
    shutil.rmtree(stack.project / "node_modules/pulumi-libvirt-native")
    npm_options = (
        "--offline",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
        "--ignore-scripts",
    )
    run_command(
        "npm",
        "install",
        *npm_options,
        "--cache",
        tmp_path / "npm",
        find_release_file("*.tgz"),
        cwd=stack.project,
    )
    boot_example(stack, hypervisor, server)


def test_wheel_installs_and_deploys_example(hypervisor, server, tmp_path):
    stack = create_fresh_stack(tmp_path, hypervisor, "python")
    install_plugin(stack, find_plugin_archive())
    python = stack.project / "venv/bin/python"
    run_command(sys.executable, "-m", "venv", "--without-pip", stack.project / "venv")
    pip_options = (
        "--no-index",
        "--find-links",
        require_artifact("build/wheels", "installed"),
        "--no-compile",
    )
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        *pip_options,
        "pip",
        find_release_file("*.whl"),
    )
    stack.env["PULUMI_PYTHON_CMD"] = str(python)
    boot_example(stack, hypervisor, server)


def test_go_module_deploys_example_with_plugin_from_release_server(hypervisor, server, tmp_path):
    stack = create_fresh_stack(tmp_path, hypervisor, "go")
    # Pulumi derives the archive's file name.
    server.add_file(
        f"releases/download/v{VERSION}/{find_plugin_archive().name}",
        find_plugin_archive().read_bytes(),
    )
    server_url = server.get_url("releases/download/v${VERSION}")
    stack.run_pulumi("plugin", "install", "resource", "libvirt", VERSION, "--server", server_url)
    use_prebuilt_program(stack, require_artifact("build/installed/go/program", "installed"))
    boot_example(stack, hypervisor, server)


def test_cargo_install_and_package_add_deploy_example(hypervisor, server, tmp_path):
    plugin = require_artifact(f"build/installed/cargo/bin/{PLUGIN}", "installed")
    stack = create_fresh_stack(tmp_path, hypervisor, "yaml")
    shutil.rmtree(stack.project / "sdks")
    install_plugin(stack, plugin)
    (command,) = re.findall(
        r"(?m)^pulumi (package add .*)", (PROJECT_ROOT / "docs/install.md").read_text()
    )
    stack.run_pulumi(*shlex.split(command))
    declaration = f"sdks/libvirt/libvirt-{VERSION}.yaml"
    assert (stack.project / declaration).read_text() == (
        PROJECT_ROOT / "examples/yaml" / declaration
    ).read_text()
    boot_example(stack, hypervisor, server)
