"""Rows, their targets, and the table of results."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from lab.programs import MIB

from .contenders import FLOOR, OURS
from .measurement import Sample

_MAX_GROWTH_FACTOR = 12


@dataclass(frozen=True)
class Row:
    """A measured operation. Each field after `title` is an optional target that must be met."""

    title: str
    times_best_peer: float | None = None
    percent_over_floor: int | None = None
    seconds: float | None = None
    memory_mib: int | None = None
    condition: str | None = None
    """The requirement that `Sample.meets_condition` refers to."""
    tenth_scale_row: "Row | None" = None
    """The row of the same operation on a tenth of the resources."""


class Results:
    def __init__(self, contenders: Sequence[str]) -> None:
        self._contenders = contenders
        self._samples: dict[Row, dict[str, list[Sample]]] = {}
        self.failures: list[str] = []
        """The trials that failed verification."""

    def add_sample(self, row: Row, contender: str, sample: Sample) -> None:
        self._samples.setdefault(row, {}).setdefault(contender, []).append(sample)

    def format_table(self) -> str:
        """Formats the results as Markdown."""
        headings = ["Work", *self._contenders, "Ours / floor", "Best peer / ours", "Target", "Met"]
        lines = [[row.title, *self._format_cells(row)] for row in self._samples]
        used_columns = [n for n in range(len(headings)) if any(line[n] for line in lines)]
        table = [headings, ["---"] * len(headings), *lines]
        return "\n".join(f"| {' | '.join(line[n] for n in used_columns)} |" for line in table)

    def _format_cells(self, row: Row) -> list[str]:
        ours = self._get_median_seconds(row, OURS)
        over_floor = _divide_optional(ours, self._get_median_seconds(row, FLOOR))
        peers = (
            self._get_median_seconds(row, name)
            for name in self._contenders
            if name not in (OURS, FLOOR)
        )
        over_peers = _divide_optional(min(filter(None, peers), default=None), ours)
        targets = self._evaluate_targets(row, over_floor, over_peers) if ours else {}
        outcomes = set(targets.values())
        return [
            *(_format_samples(self._samples[row].get(name, [])) for name in self._contenders),
            f"{over_floor:.2f}" if over_floor else "",
            f"{over_peers:.2f}" if over_peers else "",
            "; ".join(f"{t} (missed)" if met is False else t for t, met in targets.items()),
            "no" if False in outcomes else "unknown" if None in outcomes else "yes" * bool(targets),
        ]

    def _evaluate_targets(
        self, row: Row, over_floor: float | None, over_peers: float | None
    ) -> dict[str, bool | None]:
        """Whether each target is met, or None if the contenders to compare with did not run."""
        ours = self._samples[row][OURS]
        targets: dict[str, bool | None] = {}
        if times := row.times_best_peer:
            targets[f"{times:g}x the best peer"] = over_peers >= times if over_peers else None
        if percent := row.percent_over_floor:
            met = over_floor <= 1 + percent / 100 if over_floor else None
            targets[f"within {percent}% of the floor"] = met
        if row.seconds:
            targets[f"{row.seconds:g} s"] = median(s.seconds for s in ours) <= row.seconds
        if row.memory_mib:
            targets[f"under {row.memory_mib} MiB"] = (
                0 < _get_peak_memory(ours) < row.memory_mib * MIB
            )
        if row.condition:
            targets[row.condition] = all(sample.meets_condition for sample in ours)
        if row.tenth_scale_row:
            growths = {
                "time beyond Pulumi's": _divide_optional(
                    self._get_provider_seconds(row), self._get_provider_seconds(row.tenth_scale_row)
                ),
                "memory": _divide_optional(
                    _get_peak_memory(ours),
                    _get_peak_memory(self._samples[row.tenth_scale_row][OURS]),
                ),
            }
            for description, growth in growths.items():
                growth_text = f"{growth:.1f}x" if growth else "not measurable"
                target = (
                    f"{description} at most {_MAX_GROWTH_FACTOR}x that of a tenth: {growth_text}"
                )
                targets[target] = growth <= _MAX_GROWTH_FACTOR if growth else None
        return targets

    def _get_median_seconds(self, row: Row, contender: str) -> float | None:
        samples = self._samples[row].get(contender)
        return median(sample.seconds for sample in samples) if samples else None

    def _get_provider_seconds(self, row: Row) -> float | None:
        """This provider's time minus that of the no-op provider, or None if it is not positive."""
        ours, floors = self._get_median_seconds(row, OURS), self._samples[row].get(FLOOR)
        if not ours or not floors:
            return None
        return max(0, ours - median(s.seconds - (s.direct_seconds or 0) for s in floors)) or None


def _divide_optional(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _get_peak_memory(samples: list[Sample]) -> int:
    return max(sample.peak_memory for sample in samples)


def _format_samples(samples: list[Sample]) -> str:
    if not samples:
        return ""
    times = [sample.seconds for sample in samples]
    spread = (
        f"{_format_seconds(min(times))}-{_format_seconds(max(times))}, " if len(times) > 1 else ""
    )
    parts = [f"**{_format_seconds(median(times))}** ({spread}n={len(times)})"]
    if direct := [sample.direct_seconds for sample in samples if sample.direct_seconds]:
        parts.append(f"libvirt {_format_seconds(median(direct))}")
    elif memory := _get_peak_memory(samples):
        parts.append(f"peak {memory / MIB:.0f} MiB")
    notes = dict.fromkeys(note for sample in samples for note in sample.notes)
    return ", ".join([*parts, *notes])


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.{3 if seconds < 0.1 else 2 if seconds < 10 else 1}f}"
