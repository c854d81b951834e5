"""The public `Report`. It is apart from `model` so that the data need not import `terminal`."""

from reports.model import Results
from reports.terminal import render


class Report(Results):
    """The results of a run. `str` gives the text that the command line prints."""

    def __str__(self) -> str:
        return render(self).plain
