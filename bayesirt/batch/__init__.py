"""Resumable fitting of many models, on threads or any executor."""

from bayesirt.batch.cache import OutputDirectory, prepare_output_directory
from bayesirt.batch.fitting import Fits, choose_thread_count, fit_many
from bayesirt.batch.keys import derive_seed, get_root_entropy
from bayesirt.batch.tasks import report_results, run_tasks

__all__ = [
    "Fits",
    "OutputDirectory",
    "choose_thread_count",
    "derive_seed",
    "fit_many",
    "get_root_entropy",
    "prepare_output_directory",
    "report_results",
    "run_tasks",
]
