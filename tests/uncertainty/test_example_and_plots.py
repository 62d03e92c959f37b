import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt
from tests.support import run_example
from tests.uncertainty.simulation import TRUE_STATISTICS, run_study, simulate_assessment


def test_example_runs_on_a_csv_file(tmp_path, monkeypatch):
    data = simulate_assessment(3, 400, 12, schools=40)
    frame = data.to_wide().join(data.persons).rename(columns={"country": "CNT"})
    frame.loc[::3, "q1"] = 7
    frame.to_csv(tmp_path / "pupils.csv", index=False)
    options = "--items q* --missing 7 --groups CNT --weight weight --cluster school --families 1PL 2PL"
    monkeypatch.chdir(tmp_path)
    run_example("scaling_study.py", "out", "--file", "pupils.csv", "--method", "ml", *options.split())
    table = pd.read_csv("out/uncertainty_mean.csv", index_col="CNT")
    assert (np.abs(table["composite"] - TRUE_STATISTICS["mean"]) < 3 * table["te"]).all()
    assert [len(list(tmp_path.glob(f"out/*.{extension}"))) for extension in ("csv", "png")] == [8, 5]


def test_study_plots_show_table_values_and_literal_labels():
    study = run_study(simulate_assessment(1, 100, 8), {"$\\one$": "1PL", "_two": "2PL"})
    table = study.uncertainty("sd", "uniform").sort_values("composite")
    ax = birt.plot_model_error(study, "sd", "uniform")
    assert_allclose([bar.get_width() for bar in ax.patches], 2 * table["se"])
    assert_allclose(
        ax.lines[-1].get_xdata(), (study.by_model("sd")["_two"] - table["composite"])[table.index]
    )
    assert len(ax.get_legend().texts) == 3
    ax.figure.canvas.draw()
    birt.plot_model_dendrogram(study).figure.canvas.draw()
    with pytest.raises(birt.ModelError, match="two models"):
        birt.plot_model_dendrogram(study.by_model()[["_two"]])


def test_the_plot_of_bias_has_a_line_for_each_working_model():
    true = birt.Curves.of("2PL", slope=1, intercept=[-1, 1])
    easier = birt.Curves.of("2PL", slope=1, intercept=[-0.5, 1.5])
    ax = birt.plot_misspecification_bias(true, {"same": true, "easier": easier})
    assert_allclose(ax.lines[1].get_ydata(), 0, atol=1e-8)
    assert_allclose(ax.lines[2].get_ydata(), -0.5)
