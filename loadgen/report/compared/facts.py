"""What stands under a comparison's verdict."""

from loadgen.model.comparison import Comparison
from loadgen.report.facts import Fact
from loadgen.text import one_line

_COMPARED_WIDTH = 400
_REGRESSIONS_LISTED = 3  # the last ones, which are at the highest load
_NEW_ERRORS_LISTED = 5


def comparison_facts(comparison: Comparison) -> list[Fact]:
    sides = {"Before": comparison.before, "After": comparison.after}
    found = [Fact(label, f"{side.message} ({side.run_dir})") for label, side in sides.items()]
    found += [Fact("Worse", text) for text in comparison.regressions[1:][-_REGRESSIONS_LISTED:]]
    for group in comparison.new_errors[:_NEW_ERRORS_LISTED]:
        found.append(Fact("New error", f"{group.example} ({group.count:,} × {group.outcome})"))
    return [Fact(label, one_line(text, _COMPARED_WIDTH)) for label, text in found]
