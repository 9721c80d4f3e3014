"""Reports: what the compiler did, as data that can be saved, loaded and shown.

    History  --collect-->  Document  --codec-->  JSON  --extension/-->  the explorer

`document.py` is the data model and the saved format. Nothing here imports Jupyter.
"""

from compiler_lab.report.changes import diff
from compiler_lab.report.live import report_of
from compiler_lab.report.report import Report, load

__all__ = ["Report", "diff", "load", "report_of"]
