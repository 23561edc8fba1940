"""`loadgen report`"""

from pathlib import Path

from loadgen.commands.table import story_of
from loadgen.model.summary import Summary
from loadgen.report.files import write_reports
from loadgen.report.stories.story import Story
from loadgen.store.fold import load_fold
from loadgen.store.journal import is_running


def report(run: Path) -> tuple[Summary, Story]:
    fold = load_fold(run)
    story = story_of(fold)
    return write_reports(fold, story, is_running(fold.folder)), story
