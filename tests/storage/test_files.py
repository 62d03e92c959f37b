import inspect
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import bayesirt as birt
from bayesirt.models.loading import iterate_model_classes
from bayesirt.storage.loading import get_record_classes
from bayesirt.storage.schema import RECORD_TYPES
from tests.support import (
    create_responses,
    get_cached_fit,
    load_dataset,
    load_reference,
    simulate_logistic_frame,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "saved"


def save_and_load(fit, directory, families=(), **options):
    fit.save(directory / "fit.nc", **options)
    return birt.load(directory / "fit.nc", families)


def assert_same_fit(loaded, fit):
    assert repr(loaded) == repr(fit)
    for name, group in fit.idata.children.items():
        xr.testing.assert_equal(loaded.idata[name].to_dataset(), group.to_dataset())
    for table in (birt.Fit.items, birt.Fit.population, birt.abilities):
        pd.testing.assert_frame_equal(table(loaded), table(fit), check_index_type=False)
    pd.testing.assert_series_equal(loaded.criteria(), fit.criteria())
    xr.testing.assert_equal(*(birt.plausible_values(result, 2, seed=1) for result in (loaded, fit)))


@pytest.mark.parametrize(
    "settings",
    [("lsat", "2PL", "nuts"), ("timss", "GRM", "ml", "country"), ("pisa", "Rasch", "ml", "country")],
)
def test_loaded_fit_equals_the_original(settings, tmp_path):
    assert_same_fit(save_and_load(get_cached_fit(*settings), tmp_path), get_cached_fit(*settings))


def test_settings_and_special_characters_round_trip(tmp_path):
    labels = ["a/b", "=1+1", "$x$", "Ünï 日本", "<b>", "007", "", "q*"]
    frame = simulate_logistic_frame(1).set_axis(labels, axis=1)
    frame = frame.assign(group=pd.Categorical([2, 1] * 300, [2, 1]), age=np.arange(600) % 37).rename(
        index=lambda k: f"{k:05}"
    )
    model = birt.IRT(
        birt.Responses.from_wide(frame, labels),
        {"*": "2PL", "a/b": "Rasch"},
        groups="group",
        predictors="age",
        priors={"intercept": birt.Prior("StudentT", nu=4, sigma=2)},
        fixed={"slope": {"007": 1.25}},
        anchors=pd.DataFrame({"slope": [1.0], "intercept": [0.1]}, ["$x$"]),
    )
    fit = model.fit("ml", seed=1)
    assert_same_fit(save_and_load(fit, tmp_path), fit)
    assert fit.population().index.tolist() == [2, 1]


def test_only_used_and_requested_person_columns_are_saved(tmp_path):
    fit = get_cached_fit("timss", "Rasch", groups="country")
    assert list(save_and_load(fit, tmp_path).data.persons) == ["country"]
    assert list(save_and_load(fit, tmp_path, persons="sex").data.persons) == ["country", "sex"]


def test_calibration_contains_no_persons_and_scores_new_data(tmp_path):
    frame = simulate_logistic_frame(2).assign(
        group=["a", "b"] * 300, age=np.arange(600.0), name="secret-name"
    )
    data = create_responses(frame.rename(index=lambda k: f"secret-id-{k}"), survey=birt.Survey(cluster="age"))
    fit = birt.IRT(data, groups="group", predictors="age").fit("ml", seed=1)
    loaded = save_and_load(fit, tmp_path, persons=False)
    assert b"secret" not in (tmp_path / "fit.nc").read_bytes()
    assert (loaded.data.n_persons, loaded.data.n_responses, loaded.data.survey) == (0, 0, None)
    pd.testing.assert_frame_equal(loaded.items(), fit.items())
    pd.testing.assert_frame_equal(birt.abilities(loaded, data=data), birt.abilities(fit), atol=1e-3)
    assert birt.plausible_values(loaded, 2, data=data).shape == (600, 2)
    assert birt.plot_wright_map(loaded).axes and birt.plot_item_curves(loaded).axes
    with pytest.raises(birt.ModelError, match="persons=False"):
        birt.abilities(loaded)


def test_user_defined_family_must_be_passed_to_load(tmp_path):
    family = birt.Family(
        "probit", lambda theta, slope, intercept: pm.math.invprobit(slope * theta + intercept)
    )
    fit = birt.IRT(load_dataset("lsat"), family).fit("ml", seed=1)
    assert_same_fit(save_and_load(fit, tmp_path, [family]), fit)
    with pytest.raises(birt.ModelError, match=r"'probit'.*families="):
        birt.load(tmp_path / "fit.nc")


def test_failed_save_preserves_the_existing_file(tmp_path, monkeypatch):
    get_cached_fit("lsat").save(tmp_path / "fit.nc")
    original_content = (tmp_path / "fit.nc").read_bytes()

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        get_cached_fit("lsat", "1PL").save(tmp_path / "fit.nc")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_content]


def test_truncated_foreign_and_newer_files_raise(tmp_path):
    path = tmp_path / "fit.nc"
    get_cached_fit("lsat").save(path)
    original_content, tree = path.read_bytes(), xr.load_datatree(path)
    for content in (original_content[: len(original_content) // 2], b"a,b\n1,2\n", b""):
        path.write_bytes(content)
        with pytest.raises(birt.DataError, match="cut short, damaged, or no saved fit"):
            birt.load(path)
    xr.Dataset({"x": ("y", [1])}).to_netcdf(path)
    with pytest.raises(birt.DataError, match=r"not one that Fit\.save wrote"):
        birt.load(path)
    tree.attrs["format"] = 3
    tree.to_netcdf(path)
    with pytest.raises(birt.DataError, match="Upgrade"):
        birt.load(path)


def test_format_1_file_matches_the_reference():
    fit = birt.load(FIXTURE_DIRECTORY / "irt_format_1.nc")
    expected = load_reference("timss_pcm_groups")
    assert fit.criteria()["loglik"] == pytest.approx(expected["loglik"], abs=0.05)
    assert birt.reliability(fit) == pytest.approx(expected["eap_reliability"], abs=1e-3)
    assert fit.model.fit("ml").criteria()["loglik"] == pytest.approx(expected["loglik"], abs=0.05)


def test_interval_group_labels_round_trip(tmp_path):
    frame = simulate_logistic_frame(1).assign(band=pd.cut(np.arange(600), [-1, 50, 200, 600]))
    fit = birt.IRT(create_responses(frame), groups="band").fit("ml", seed=1)
    assert_same_fit(save_and_load(fit, tmp_path), fit)


def test_the_schema_lists_every_field_of_every_saved_class():
    classes = get_record_classes(iterate_model_classes())
    for class_name, field_names in RECORD_TYPES.values():
        assert set(field_names.values()) == set(inspect.signature(classes[class_name]).parameters) - {"data"}


def test_a_file_contains_no_internal_class_or_field_name(tmp_path):
    get_cached_fit("timss", "Rasch", groups="country").save(tmp_path / "fit.nc")
    settings = xr.load_datatree(tmp_path / "fit.nc")["bayesirt"]["settings"].to_numpy().tobytes()
    assert not any(name in settings for name in (b"PersonDesign", b"PredictorCoding", b"layout", b"IRT"))


@pytest.mark.parametrize("method", ["ml", "nuts"])
def test_derived_variables_are_saved_and_do_not_change_the_tables(method, tmp_path):
    original = get_cached_fit("lsat", method=method)
    fit = birt.Fit(original.model, original.idata.copy())
    posterior = fit.idata["posterior"]
    posterior["mean_slope"] = posterior["slope"].mean("item").assign_attrs(unit="logit", is_mean=True)
    posterior["is_steep"] = posterior["slope"] > 0.7
    posterior["curve"] = posterior["slope"] * xr.DataArray([-1.0, 0.0, 1.0], {"theta": [-1, 0, 1]})
    fit.idata["notes/stacked"] = posterior.to_dataset()[["slope"]].stack(sample=("chain", "draw"))
    fit.idata["threshold"] = xr.DataArray(0.7)
    loaded = save_and_load(fit, tmp_path)
    xr.testing.assert_equal(loaded.idata["posterior"].to_dataset(), posterior.to_dataset())
    assert loaded.idata["posterior"]["mean_slope"].attrs == {"unit": "logit"}
    assert posterior["mean_slope"].attrs["is_mean"]
    np.testing.assert_array_equal(*(tree["notes/stacked"]["slope"] for tree in (loaded.idata, fit.idata)))
    assert loaded.idata["threshold"] == 0.7
    for result in (fit, loaded):
        pd.testing.assert_frame_equal(result.items(), original.items())


def test_a_format_1_file_with_a_derived_variable_loads(tmp_path):
    tree = xr.load_datatree(FIXTURE_DIRECTORY / "nuts_format_1.nc")
    tree["posterior"]["variance"] = tree["posterior"]["difficulty"].var("item")
    tree.to_netcdf(tmp_path / "fit.nc")
    loaded = birt.load(tmp_path / "fit.nc")
    assert "variance" in loaded.idata["posterior"]
    pd.testing.assert_frame_equal(loaded.items(), birt.load(FIXTURE_DIRECTORY / "nuts_format_1.nc").items())


def test_any_changed_bit_or_truncation_is_detected(tmp_path):
    get_cached_fit("timss", "GRM", "ml", "country").save(path := tmp_path / "fit.nc")
    content = path.read_bytes()
    for offset in [*np.random.default_rng(3).integers(len(content), size=40), 0, -1, -40]:
        damaged = bytearray(content)
        damaged[offset] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(birt.DataError, match="checksum"):
            birt.load(path)
    for removed_count in (1, 48, 2000):
        path.write_bytes(content[:-removed_count])
        with pytest.raises(birt.DataError, match="damaged"):
            birt.load(path)


@pytest.mark.parametrize("settings", [("timss", "GRM", "ml", "country"), ("lsat", "2PL", "nuts")])
def test_draws_are_matched_by_label(settings, tmp_path):
    fit = get_cached_fit(*settings)
    order = {"item": np.roll(fit.data.item_ids, 2), "group": fit.model.get_labels("mean")[::-1].to_numpy()}
    reordered = fit.idata.sel(order).map_over_datasets(xr.Dataset.transpose)
    for result in (birt.Fit(fit.model, reordered), save_and_load(birt.Fit(fit.model, reordered), tmp_path)):
        for table in (birt.Fit.items, birt.Fit.population, birt.abilities):
            pd.testing.assert_frame_equal(table(result), table(fit))
    renamed = fit.idata.copy()
    renamed["posterior"] = renamed["posterior"].to_dataset().assign_coords(item=fit.data.item_ids + "b")
    with pytest.raises(birt.ModelError, match="another model's"):
        birt.Fit(fit.model, renamed)


def test_assigning_idata_updates_the_tables():
    original = get_cached_fit("lsat", method="nuts")
    fit = birt.Fit(original.model, original.idata)
    fit.items()
    fit.idata = fit.idata.isel(draw=slice(100))
    np.testing.assert_allclose(fit.items()["slope"], fit.idata["posterior"]["slope"].mean(("chain", "draw")))


def test_response_columns_and_category_order_round_trip(tmp_path):
    source = create_responses(
        simulate_logistic_frame(4).assign(grade=pd.Categorical([9, 10, 8] * 200, [10, 9, 8], True))
    )
    columns = pd.DataFrame(
        {
            "position": pd.Categorical(source.cells.item % 3, [2, 0, 1]),
            "rater": pd.Categorical(np.resize(["zoe", None, "=abe"], source.n_responses), ["zoe", "=abe"]),
        }
    )
    data = birt.Responses(source.cells, source.persons, source.items, response_columns=columns)
    fit = birt.IRT(data, "Rasch").fit("ml", seed=1)
    loaded = save_and_load(fit, tmp_path, persons="grade").data
    pd.testing.assert_frame_equal(loaded.response_columns, columns)
    pd.testing.assert_frame_equal(loaded.persons, data.persons)
    assert save_and_load(fit, tmp_path, persons=False).data.response_columns.columns.empty
    assert b"zoe" not in (tmp_path / "fit.nc").read_bytes()


@pytest.mark.parametrize("denial_count", [2, 100])
def test_save_retries_after_a_permission_error(denial_count, tmp_path, monkeypatch):
    (path := tmp_path / "fit.nc").write_bytes(b"old")
    denials, replace = iter(range(denial_count)), Path.replace

    def replace_file_or_raise(source, target):
        if next(denials, None) is not None:
            raise PermissionError("[WinError 5] Access is denied")
        return replace(source, target)

    fit = get_cached_fit("lsat")
    monkeypatch.setattr(Path, "replace", replace_file_or_raise)
    if denial_count == 2:
        assert save_and_load(fit, tmp_path).n_draws == fit.n_draws
    else:
        with pytest.raises(PermissionError, match="has it open"):
            fit.save(path)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
