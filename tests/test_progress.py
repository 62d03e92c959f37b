import sys
import warnings

from bayesirt.progress import track_progress


def test_notebook_without_ipywidgets_gets_no_warning(monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert list(track_progress([1, 2], "Fitting", progressbar=True)) == [1, 2]
    assert caught == []
