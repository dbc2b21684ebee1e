"""--memory-fraction reaches JAX before it opens a GPU."""

import os
from unittest import mock

import pytest
from jaxlib import xla_client

from commands import train
from jaxmp.trainer import cluster


@pytest.mark.parametrize(("flags", "share"), [("--memory-fraction 0.95", 0.95), ("", 0.5)])
def test_the_flag_overrides_the_environment_before_the_devices_open(tmp_path, flags, share):
    seen = []

    def join(*_, **__):
        seen.append(xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"])
        raise KeyboardInterrupt

    environment = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5", "XLA_CLIENT_MEM_FRACTION": ""}
    with mock.patch.dict(os.environ, environment), mock.patch.object(cluster, "join", join):
        train(tmp_path, flags)
    assert seen == [share]


def test_a_percentage_is_refused(tmp_path, capsys):
    assert train(tmp_path, "--memory-fraction 95") == 2
    assert "--memory-fraction must be above 0 and below 1, not 95" in capsys.readouterr().err
