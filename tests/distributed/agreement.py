"""Comparing what a scenario gave with what it gives on one process."""

import pytest
import torch

TOLERANCE = 1e-5


def assert_agree(found, expected, tolerance=TOLERANCE, where="result"):
    """Tensors must agree absolutely. Logged figures above 1, such as summed log-probabilities, agree relatively."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_agree(found[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert_agree(dict(enumerate(found)), dict(enumerate(expected)), tolerance, where)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, msg=lambda text: f"{where}: {text}")
    else:
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance), f"{where}: {found} is not {expected}"
