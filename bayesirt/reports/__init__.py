"""The HTML calibration report."""

from bayesirt.reports.writing import write_report

__all__ = ["write_report"]
