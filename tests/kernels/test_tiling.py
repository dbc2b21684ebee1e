import pytest

from jaxmp_kernels import tiling


@pytest.mark.parametrize("size", [1, 21, 128, 768, 1024, 2304, 50257, 2**20 + 461, 2**32 + 131])
def test_spans_cover_every_element_once(size):
    spans = tiling.spans(size)
    assert [span.start for span in spans] == [0] + [span.stop for span in spans[:-1]]
    assert spans[-1].stop == size
    assert all(span.tiles * span.width < 2**31 for span in spans)
    assert all(span.start % span.vector == 0 for span in spans if span.width > 1)


@pytest.mark.parametrize("signatures", [[], ["a"], ["a"] * 100, list(range(70))])
def test_every_leaf_is_in_one_launch(signatures):
    launches = tiling.launches(signatures)
    assert sorted(i for launch in launches for i in launch) == list(range(len(signatures)))
    assert all(0 < len(launch) <= 24 for launch in launches)


def test_a_transformers_layers_share_one_kernel():
    signatures = ["tokens", "positions"] + ["norm", "norm", "qkv", "out", "up", "down"] * 12
    launches = [tuple(signatures[i] for i in launch) for launch in tiling.launches(signatures)]
    assert (len(launches), len(set(launches))) == (13, 2)
