"""Finding regressions against an earlier profile."""

from dataclasses import dataclass, field

from ft_recipes.errors import InputError
from ft_recipes.profiling.analysis import step_noise
from ft_recipes.profiling.report import Profile, Row, differing_conditions


@dataclass
class Comparison:
    compared: list[str] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)
    """A sentence for each."""
    unmatched: list[str] = field(default_factory=list)
    """Rows that were measured earlier and not tried now."""
    differing_conditions: list[str] = field(default_factory=list)


def compare(
    earlier: Profile, now: Profile, *, speed_tolerance: float = 10, memory_tolerance: float = 5
) -> Comparison:
    """Tolerances are in percent. Raises InputError if the two have no measured row in common."""
    result = Comparison(differing_conditions=differing_conditions(earlier, now))
    # The label tells a switch that was turned on from one that was turned off.
    rows = {(row.name, row.label): row for row in now.rows}
    for before in earlier.rows:
        if not before.figures or before.kind == "repeat":
            continue
        if after := rows.get((before.name, before.label)):
            result.compared.append(before.name)
            result.regressions += _regressions(before, after, speed_tolerance, memory_tolerance)
        else:
            result.unmatched.append(before.name)
    if not result.compared:
        raise InputError("The two profiles have no measured row in common. Use the earlier one's options.")
    return result


def _regressions(before: Row, after: Row, speed_tolerance: float, memory_tolerance: float) -> list[str]:
    if not (before.figures and after.figures):
        return [f"{after.name} ran earlier, and now does not: {after.reason}"]
    (old_peak, old_speed), (peak, speed) = before.figures, after.figures
    slower, larger = 100 * (1 - speed / old_speed), 100 * (peak / old_peak - 1)
    found = []
    if slower > speed_tolerance:
        noise = 100 * step_noise(after, before)
        doubt = f" Its steps vary by {noise:.0f}%, so more --steps may clear it." if slower <= noise else ""
        found.append(
            f"{after.name} is {slower:.1f}% slower: {old_speed:,.1f} to {speed:,.1f} tokens/s.{doubt}"
        )
    if larger > memory_tolerance:
        found.append(
            f"{after.name} needs {larger:.1f}% more memory: {old_peak / 2**30:.2f} to {peak / 2**30:.2f} GiB."
        )
    return found
