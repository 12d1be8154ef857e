"""A Pulumi stack, driven through the real CLI on a file backend."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .process import Argument, Process
from .project import BUILD_DIRECTORY, PROJECT_ROOT, require_artifact
from .vault import SECRETS_PROVIDER, get_vault_environment

Json = dict[str, Any]

_STACK_NAME = "lab"
# Pulumi's processes are short-lived, so they collect garbage only near this limit.
_GO_SETTINGS = {"GOGC": "off", "GOMEMLIMIT": "1GiB"}


def find_pulumi_cli() -> Path:
    """The `pulumi` on PATH, or else the one that `make` built."""
    return Path(shutil.which("pulumi") or require_artifact("build/bin/pulumi", "tools"))


def _find_tuned_cli() -> Path:
    """The CLI that `scripts/build-tuned-pulumi` builds, or else the ordinary one."""
    cli = find_pulumi_cli()
    tuned_cli = cli.with_name("pulumi-tuned")
    return tuned_cli if tuned_cli.exists() else cli


def build_pulumi_environment(directory: Path) -> dict[str, str]:
    """An environment in which Pulumi writes only to `directory` and makes no network request."""
    excluded_prefixes = ("PULUMI_", "LIBVIRT_", "VAULT_")
    return {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    } | {
        "PULUMI_HOME": str(directory / "home"),
        "PULUMI_BACKEND_URL": directory.as_uri(),
        "PULUMI_CONFIG_PASSPHRASE": "lab",
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
        "PULUMI_IGNORE_AMBIENT_PLUGINS": "true",
        # The Python host that `make` builds does not support the CLI's virtualenv option.
        "PULUMI_PYTHON_CMD": str(BUILD_DIRECTORY / "venv/bin/python"),
        # tsc checks the types once, so each run can skip that.
        "PULUMI_NODEJS_TRANSPILE_ONLY": "true",
        "XDG_CACHE_HOME": str(directory / "cache"),
        "no_proxy": "127.0.0.1,localhost",
        "NO_PROXY": "127.0.0.1,localhost",
    }


def install_plugin(home: Path, plugin: Path, version: str | None = None) -> None:
    """Installs `plugin` in the `PULUMI_HOME` `home`. `version` defaults to the schema's."""
    version = (
        version or json.loads(require_artifact("schema.json", "schema").read_text())["version"]
    )
    directory = home / "plugins" / f"resource-libvirt-v{version}"
    directory.mkdir(parents=True)
    (directory / "pulumi-resource-libvirt").symlink_to(plugin)


def strip_ciphertext(text: str) -> str:
    """Removes encrypted values, whose random base64 can contain any word that a test looks for."""
    return re.sub(r"\bv1:[A-Za-z0-9+/=]+:[A-Za-z0-9+/=:]+", "", text)


def parse_diagnostics(output: str) -> list[tuple[str, str]]:
    """The name and the messages of each libvirt resource under `Diagnostics`."""
    return re.findall(r"(?m)^  libvirt:index:\w+ \((\w+)\):\n((?:    .*\n|\n(?=    ))+)", output)


@dataclass(frozen=True)
class PlannedStep:
    """What a preview plans for one resource."""

    op: str
    """`create`, `update`, `replace`, `delete`, `import` and so on."""
    diff: dict[str, str]
    """Each changed property's path, with `add`, `update`, `delete` or one of those + `-replace`."""


class Stack:
    """A stack in the empty `directory`, with the plugin under test and `uri` as its `libvirt:uri`.

    Its program is a copy of `examples/<example>`, or is set by `write_program`. With `home`,
    it uses the plugin that is installed there. With `is_tuned`, Pulumi starts faster than
    with the defaults: it is built without `zxcvbn`, uses the secrets provider of
    `vault.py`, and collects garbage late.

    Commands raise `CommandError` with their whole output. With `fails=True` they must fail
    instead, and return it. `env` and `cli` may be changed.
    """

    is_tuned_by_default = False
    """True under pytest. Benchmarks, the demo and recorded states use the defaults."""

    def __init__(
        self,
        directory: Path,
        uri: str | None,
        *,
        example: str | None = None,
        home: Path | None = None,
        is_tuned: bool | None = None,
    ) -> None:
        self.project = directory / "project"
        self.env = build_pulumi_environment(directory)
        self._checkpoint_file = directory / f".pulumi/stacks/{_STACK_NAME}/{_STACK_NAME}.json"
        self.project.mkdir(parents=True)

        if home:
            self.env["PULUMI_HOME"] = str(home)
        else:
            plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build")
            install_plugin(Path(self.env["PULUMI_HOME"]), plugin)

        if example:
            ignore = shutil.ignore_patterns("node_modules", "venv")
            source = PROJECT_ROOT / "examples" / example
            shutil.copytree(source, self.project, ignore=ignore, dirs_exist_ok=True)
        else:
            self.write_program({})
        is_tuned = self.is_tuned_by_default if is_tuned is None else is_tuned
        self.cli = _find_tuned_cli() if is_tuned else find_pulumi_cli()
        self._is_tuned = is_tuned
        if is_tuned:
            self.env |= get_vault_environment() | _GO_SETTINGS
        secrets_provider = SECRETS_PROVIDER if is_tuned else "passphrase"
        self.run_pulumi("stack", "init", _STACK_NAME, f"--secrets-provider={secrets_provider}")
        if uri:
            # The same as `pulumi config set`, without another start of the CLI.
            with (self.project / f"Pulumi.{_STACK_NAME}.yaml").open("a") as settings:
                settings.write(f"config:\n  libvirt:uri: {json.dumps(uri)}\n")

    def write_program(
        self,
        resources: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes `Pulumi.yaml` with these sections."""
        sections = {"variables": variables, "resources": resources, "outputs": outputs}
        program = {"name": _STACK_NAME, "runtime": "yaml"} | {
            k: v for k, v in sections.items() if v
        }
        # JSON is YAML, apart from escaped surrogate pairs.
        (self.project / "Pulumi.yaml").write_text(json.dumps(program, indent=2, ensure_ascii=False))

    def use_oldest_cli(self) -> None:
        """Runs later commands with the oldest supported CLI, which has the YAML host only."""
        self.cli = require_artifact("build/oldest-cli/pulumi", "oldest-cli")
        # It does not read the stack selection that a later CLI has saved.
        self.run_pulumi("stack", "select", _STACK_NAME)

    def set_config(self, key: str, value: str | None, *, secret: bool = False) -> None:
        """Sets a configuration value, or removes it if `value` is None."""
        if value is None:
            self.run_pulumi("config", "rm", key)
        else:
            self.run_pulumi(
                "config", "set", "--secret" if secret else "--plaintext", "--", key, value
            )

    def start_command(self, *args: Argument) -> Process:
        """Starts `pulumi` with `args` in the background."""
        flags = ("--non-interactive", "--color=never")
        return Process(self.cli, *flags, *args, cwd=self.project, env=self.env)

    def start_up(self, *flags: str) -> Process:
        return self.start_command("up", "--yes", "--skip-preview", *flags)

    def run_pulumi(self, *args: Argument, fails: bool = False) -> str:
        return self.start_command(*args).wait_for_output(fails=fails)

    def run_up(self, *flags: str, fails: bool = False) -> str:
        return self.start_up(*flags).wait_for_output(fails=fails)

    def run_preview(self, *flags: str, fails: bool = False) -> str:
        return self.run_pulumi("preview", *flags, fails=fails)

    def run_refresh(self, *flags: str, fails: bool = False) -> str:
        return self.run_pulumi("refresh", "--yes", "--skip-preview", *flags, fails=fails)

    def run_destroy(self, *flags: str, fails: bool = False) -> str:
        return self.run_pulumi("destroy", "--yes", "--skip-preview", *flags, fails=fails)

    def get_outputs(self) -> Json:
        """The stack outputs, with secrets in plaintext."""
        outputs: Json = json.loads(self.run_pulumi("stack", "output", "--json", "--show-secrets"))
        return outputs

    def export_state(self, *flags: str) -> Json:
        """The exported deployment. Secrets are encrypted, unless `--show-secrets` is given."""
        deployment: Json | None = None
        if self._is_tuned and not flags and self._checkpoint_file.exists():
            # `stack export` would print this member unchanged. An example has another path.
            deployment = json.loads(self._checkpoint_file.read_text())["checkpoint"].get("latest")
        if deployment is None:
            deployment = json.loads(self.run_pulumi("stack", "export", *flags))["deployment"]
        return deployment

    def export_plaintext(self) -> str:
        """The part of the exported state that is readable without the key."""
        return strip_ciphertext(json.dumps(self.export_state()))

    def get_resource_state(self, name: str) -> Json:
        """The state of the resource called `name`, or `Type::name` where names are shared."""
        resources: list[Json] = self.export_state().get("resources", [])
        short_names = _get_short_names([resource["urn"] for resource in resources])
        return {short_names[resource["urn"]]: resource for resource in resources}[name]

    def get_planned_steps(self, *flags: str) -> dict[str, PlannedStep]:
        """The changes that a preview plans, by the names that `get_resource_state` takes."""
        steps: list[Json] = json.loads(self.run_preview("--json", "--show-sames", *flags))["steps"]
        short_names = _get_short_names([step["urn"] for step in steps])
        # The `replace` step already reports its create and its delete.
        omitted_operations = ("same", "create-replacement", "delete-replaced")
        return {
            short_names[step["urn"]]: PlannedStep(
                step["op"],
                {path: diff["kind"] for path, diff in (step.get("detailedDiff") or {}).items()},
            )
            for step in steps
            if step["op"] not in omitted_operations and "::pulumi:" not in step["urn"]
        }

    def assert_clean(self) -> None:
        """Asserts that the program, the state and the hypervisor have no differences."""
        self.run_preview("--expect-no-changes", "--diff")
        self.run_refresh("--expect-no-changes", "--diff")
        self.run_preview("--expect-no-changes", "--diff")


def _get_short_names(urns: list[str]) -> dict[str, str]:
    """Each URN's short name: `web`, or `Domain::web` if other types have a `web` too."""
    parts = {urn: urn.split("::", 3)[2:] for urn in urns}
    names = [name for _, name in parts.values()]
    return {
        urn: name if names.count(name) == 1 else f"{token.rpartition(':')[2]}::{name}"
        for urn, (token, name) in parts.items()
    }
