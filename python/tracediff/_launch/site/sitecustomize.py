"""`tracediff run` puts this folder on PYTHONPATH, so that Python runs this file as each process of the job starts."""

import importlib.machinery
import importlib.util
import os
import sys


def _arm(package_folder: str) -> None:
    # The job's environment need not have tracediff, so it is loaded from here without changing `sys.path`.
    if "tracediff" not in sys.modules:
        spec = importlib.util.spec_from_file_location("tracediff", os.path.join(package_folder, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["tracediff"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["tracediff"])
    start_up = importlib.import_module("tracediff._record.start_up")
    start_up.wait_for_torch(start_up.Patches())


def _run_the_one_that_this_hides() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
# Helpers of the job may run on a Python that tracediff does not support.
try:
    if "TRACEDIFF_SETTINGS" in os.environ and sys.hexversion >= 0x030A0000:
        _arm(os.path.dirname(os.path.dirname(_here)))
finally:
    _run_the_one_that_this_hides()
