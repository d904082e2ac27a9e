import pytest


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)])
def device(request):
    """The CPU run checks the test itself, on machines that cannot run the other."""
    import torch

    if request.param == "cuda" and torch.cuda.device_count() > 1:
        request.getfixturevalue("monkeypatch").setattr(torch.cuda, "device_count", lambda: 1)  # no DataParallel
    return request.param
