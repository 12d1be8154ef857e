"""The paths of the project's directories and build artifacts."""

from pathlib import Path

LAB_DIRECTORY = Path(__file__).resolve().parent
PROJECT_ROOT = LAB_DIRECTORY.parents[1]
BUILD_DIRECTORY = PROJECT_ROOT / "build"


class MissingDependencyError(Exception):
    """A package, build artifact or privilege that the lab needs is missing."""


def require_artifact(path: str, make_target: str) -> Path:
    """Resolves `path` against the project root. If it is missing, the error names `make_target`."""
    artifact = PROJECT_ROOT / path
    if not artifact.exists():
        raise MissingDependencyError(f"{path} is missing: run `make {make_target}`")
    return artifact
