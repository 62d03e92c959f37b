import json
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture(scope="session")
def reference_directory():
    return Path(__file__).parent / "reference"


@pytest.fixture(scope="session")
def reference_frame(reference_directory):
    return pd.read_csv(reference_directory / "survey.csv.gz", index_col="person").copy()


@pytest.fixture
def frame(reference_frame):
    """15 strata of two clusters, with values and stored replicates. `site` is crossed with the clusters."""
    return reference_frame.assign(
        site=[["north", "south", "west"][person % 3] for person in reference_frame.index],
        half=reference_frame["psu"] % 2,
        item1=(reference_frame["value"] > 0).astype(int),
        item2=(reference_frame["pv1"] > 500).astype(int),
    )


@pytest.fixture(scope="session")
def r_results(reference_directory):
    return json.loads((reference_directory / "survey.json").read_text())
