import pytest

from tests.support import load_reference, run_example


def test_the_quick_start_estimates_the_difference_between_countries(tmp_path):
    names = run_example("quickstart.py", tmp_path)
    expected = load_reference("fims_2pl_groups")["population"]["groups"]["JPN"]["mean"]
    assert names["fit"].population().loc["JPN", "mean"] == pytest.approx(expected, abs=0.02)
    assert (tmp_path / "fims_item_curves.png").stat().st_size > 10_000


def test_check_example_detects_the_simulated_misfit(tmp_path):
    names = run_example("check_a_test.py", tmp_path)
    assert set(names["screening"].log.query("kind == 'item'")["label"]) == {"q05", "q09"}
    assert list(names["pairs"].query("flag").index) == [("q13", "q14")]
    assert list(names["gaps"].query("flag").index) == [("translated", "q20")]
    assert len(list(tmp_path.glob("check_*.png"))) == 9


def test_standards_example_labels_its_bookmarks_as_simulated(tmp_path, capsys):
    measures = run_example("standards.py", "--bootstraps", 99, "--folder", tmp_path)["measures"]
    assert "MADE UP" in capsys.readouterr().out
    assert 0 < measures["over draws"]["kappa"] < measures["as assigned"]["kappa"]
    assert len(list(tmp_path.glob("standards_*.png"))) == 5


@pytest.mark.slow
def test_questionnaire_example_finds_positive_slopes_and_the_known_gender_differences(tmp_path):
    names = run_example("questionnaire.py", tmp_path)
    assert (names["fit"].items()["slope"] > 0.5).all()
    assert names["correlations"].loc[("agreeableness", "extraversion"), "correlation"] > 0.5
    lower = names["coefficients"]["coefficient_lower"].xs("gender", level="predictor")
    assert (lower[["agreeableness", "neuroticism"]] > 0).all()
    assert (tmp_path / "bfi_neuroticism.png").stat().st_size > 10_000


def test_pre_post_example_recovers_the_change_despite_dropout():
    names = run_example("pre_post.py")
    effect, change = names["effects"].loc["change", "treated"], names["change"].loc["pre", "post"]
    assert abs(effect["coefficient"] - names["TRUE_EFFECT"]) < 2.5 * effect["coefficient_sd"]
    assert abs(change["mean"] - 0.5) < 2.5 * change["mean_sd"]


def test_assessment_cycle_example_recovers_the_simulated_results(tmp_path, capsys):
    names = run_example("assessment_cycle.py", "--output", tmp_path)
    assert "SIMULATED" in capsys.readouterr().out
    assert names["dropped"].index.tolist() == [("math", "M072003")]
    for name in ("means", "gender_gaps", "levels"):
        actual, expected = names[name]["bayesirt"], names[name]["official"]
        assert ((actual["estimate"] - expected["estimate"]).abs() < 2 * actual["se"]).all()
    trends = names["trends"]
    assert ((trends["change"] - trends["official"]).abs() < 2.5 * trends["se"]).all()
    report = (tmp_path / "report.html").read_text()
    assert report.count("Advanced") == 2 and "Dimension science" in report
    assert len(list(tmp_path.glob("*.png"))) == 4 and (tmp_path / "plausible_values.sav").exists()
