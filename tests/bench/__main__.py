"""Runs a suite, and prints its table. Progress goes to standard error."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from . import main_suite, wide_suite
from .checks import VerificationError
from .contenders import FLOOR, OURS, Contender, FloorDeployment, PulumiDeployment
from .inputs import ImageCache
from .peers import BridgedDeployment, TofuDeployment, translate_for_08, translate_for_09
from .report import Results
from .trial import Scenario, Trial

_SUITES = {"main": main_suite.SCENARIOS, "wide": wide_suite.SCENARIOS}
_REPEATS = {"main": 3, "wide": 1}
_LEGEND = """\
Seconds: **the median** (the least and the most, and the number of runs). "peak" is the plugin's
memory, and "libvirt" the direct calls' part of the floor."""


def main() -> None:
    parser = _build_parser()
    options = parser.parse_args()
    if (options.tf8 or options.tf9) and not options.tofu:
        parser.error("the Terraform providers need the path of `tofu` too")
    with TemporaryDirectory(prefix="bench-") as name:
        directory = Path(name)
        scenarios = {scenario.name: scenario for scenario in _SUITES[options.suite]}
        contenders = {c.name.lower(): c for c in _create_contenders(options, directory)}
        for selected, known in (options.rows, scenarios), (options.contenders, contenders):
            if unknown := [name for name in selected if name not in known]:
                parser.error(f"unknown name `{unknown[0]}`; choose from: {' '.join(known)}")
        selected_contenders = [contenders[name] for name in options.contenders or contenders]
        results = Results([contender.name for contender in selected_contenders])
        try:
            for name in options.rows or scenarios:
                _run_scenario(scenarios[name], selected_contenders, options, directory, results)
        finally:
            print(results.format_table(), _LEGEND, *results.failures, sep="\n\n")


def _run_scenario(
    scenario: Scenario,
    contenders: Sequence[Contender],
    options: argparse.Namespace,
    directory: Path,
    results: Results,
) -> None:
    """Rotates the order of `contenders` at each repeat, so that load changes affect all equally."""
    eligible = [contender for contender in contenders if scenario.is_eligible(contender)]
    elapsed_seconds: dict[str, float] = defaultdict(float)
    for _ in range(options.repeats or _REPEATS[options.suite]):
        for contender in eligible:
            if contender.is_peer and elapsed_seconds[contender.name] > options.peer_time_limit:
                continue
            start_time = time.monotonic()
            try:
                with (
                    TemporaryDirectory(dir=directory) as trial_directory,
                    Trial(
                        scenario, contender, Path(trial_directory), ImageCache(directory), results
                    ) as trial,
                ):
                    scenario.run(trial)
            except (VerificationError, TimeoutError) as error:
                if not contender.is_peer:
                    raise
                print(error, file=sys.stderr)
                results.failures.append(f"{contender.name} failed a run of `{scenario.name}`.")
            seconds = time.monotonic() - start_time
            elapsed_seconds[contender.name] += seconds
            print(f"{scenario.name}, {contender.name}: {seconds:.1f} s in total", file=sys.stderr)
        eligible = eligible[1:] + eligible[:1]


def _create_contenders(options: argparse.Namespace, directory: Path) -> list[Contender]:
    contenders = [
        PulumiDeployment.create_contender(OURS, options.plugin, directory),
        FloorDeployment.create_contender(FLOOR, options.idle, directory),
    ]
    if options.suite == "main":
        if options.pl:
            contenders.append(
                BridgedDeployment.create_contender("PL", options.pl, directory, "0.5.4")
            )
        if options.tf8:
            contenders.append(
                TofuDeployment.create_contender("TF8", options.tofu, options.tf8, translate_for_08)
            )
        if options.tf9:
            contenders.append(
                TofuDeployment.create_contender("TF9", options.tofu, options.tf9, translate_for_09)
            )
    return contenders


def _parse_executable_path(text: str) -> Path:
    path = Path(text).resolve()
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return path


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    add = parser.add_argument
    add("--plugin", type=_parse_executable_path, required=True, help="pulumi-resource-libvirt")
    add("--idle", type=_parse_executable_path, required=True, help="the no-op provider")
    add("--pl", type=_parse_executable_path, help="the plugin of pulumi-libvirt 0.5.4")
    add("--tf8", type=_parse_executable_path, help="terraform-provider-libvirt 0.8.3")
    add("--tf9", type=_parse_executable_path, help="terraform-provider-libvirt 0.9.7")
    add("--tofu", type=_parse_executable_path, help="OpenTofu")
    add("--suite", choices=_SUITES, default="main")
    add("--rows", nargs="*", default=[], help="only these groups of rows")
    add("--contenders", nargs="*", default=[], help="only these of: ours floor pl tf8 tf9")
    add("--repeats", type=int, help="by default 3, and 1 for the wide suite")
    add(
        "--peer-time-limit",
        type=float,
        default=20,
        help="total seconds after which a peer is not repeated",
    )
    return parser


if __name__ == "__main__":
    main()
