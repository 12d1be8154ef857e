"""The schema is valid, and the SDKs generated from it compile. None of this needs root."""

import sys

from lab import Process, run_command
from lab.project import PROJECT_ROOT, require_artifact
from lab.stack import build_pulumi_environment, find_pulumi_cli


def test_schema_passes_pulumi_schema_check(tmp_path):
    check_command = (
        find_pulumi_cli(),
        "schema",
        "check",
        require_artifact("schema.json", "schema"),
    )
    Process(*check_command, env=build_pulumi_environment(tmp_path)).wait_for_output()


def test_typescript_example_compiles_against_the_sdk():
    # `make sdk` has compiled the SDK into the type declarations that `tsc` reads here.
    run_command(
        require_artifact("build/node/node_modules/.bin/tsc", "sdk"),
        "--project",
        PROJECT_ROOT / "tools/node",
    )


def test_python_sdk_imports():
    run_command(
        sys.executable, "-c", "from pulumi_libvirt_native import Domain, DomainDiskArgs, outputs"
    )


def test_python_example_type_checks_against_the_sdk():
    run_command(sys.executable, "-m", "mypy", "examples/python", cwd=PROJECT_ROOT)


def test_go_sdk_compiles_and_vets():
    run_command("go", "build", "./...", cwd=require_artifact("sdk/go", "sdk"))
    run_command("go", "vet", "./...", cwd=require_artifact("sdk/go", "sdk"))
