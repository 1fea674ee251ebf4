"""A forecast model with exponential smoothing opens with the same dates, values and band."""

import io

import pandas as pd

from tests.cli.support import jitnet
from tests.formats.make_version_1_smoothing import FOLDER


def test_a_short_monthly_series():
    printed = jitnet("predict", FOLDER / "model.safetensors", FOLDER / "sales.csv").stdout
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(printed)), pd.read_csv(FOLDER / "expected.csv"), rtol=1e-4)
