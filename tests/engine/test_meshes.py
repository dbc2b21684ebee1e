"""Every mesh trains as one device does, on virtual CPU devices and over NCCL."""

import json

import pytest

import mesh_cases
from mesh_cases import CASES, GPU_CASES, Case
from processes import free_port, run_job, sharing_one_gpu


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Compares a case's run with a one-device run of its model, which is made and read once."""
    references = {}

    def compare(case, folder):
        if (name := str(case.model)) not in references:
            one_device = tmp_path_factory.mktemp("one-device")
            step = mesh_cases.run(Case(model=case.model), one_device)
            references[name] = step, mesh_cases.read(one_device, step)
        step, expected = references[name]
        return mesh_cases.differences(mesh_cases.read(folder, step), expected)

    return compare


# The other cases and test_muon.py have the same families, axes and stages, in other combinations.
SLOW = {"interleaved", "odd-data", "odd-data-zero-3", "bert-2x2x2-sequence", "tuned-2x2x2-sequence"}
SLOW |= {"llama-2x2x2-zero-3", "odd-data-pipeline-zero-2", "tuned-odd-data-pipeline-zero-3"}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow) if x in SLOW else x for x in CASES]
)
def test_twenty_steps_with_dropout_equal_one_devices(name, errors, tmp_path):
    mesh_cases.run(CASES[name], tmp_path)
    loss_error, gradient_error = errors(CASES[name], tmp_path)
    print(f"{name}: losses {loss_error:.1e}, gradients {gradient_error:.1e}")
    assert loss_error < 1e-4
    assert gradient_error < 1e-5


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("processes", "family", "stage"), sorted({case.job for case in GPU_CASES.values()})
)
def test_the_same_over_nccl(processes, family, stage, errors, tmp_path):
    cases = {name: x for name, x in GPU_CASES.items() if x.job == (processes, family, stage)}
    program = [mesh_cases.__file__, tmp_path, free_port(), processes]
    codes, outputs = run_job(
        tmp_path,
        [([*program, number, *cases], sharing_one_gpu(number)) for number in range(processes)],
        timeout=800,
    )
    assert codes == [0] * processes, "\n".join(outputs)
    for name, case in cases.items():
        limits = 1e-4, 1e-5
        if "precision" in case.model:
            limits = 2**-5, 2**-5  # Sixteen roundings.
            record = json.loads((tmp_path / name / "record.json").read_text())
            attention = "jaxmp_attention_backward" if "attention" in case.model else "cudnn$fmha"
            assert record["kernels"] == [attention, "jaxmp_norm"]
        loss_error, gradient_error = errors(case, tmp_path / name)
        print(f"{name}: losses {loss_error:.1e}, gradients {gradient_error:.1e}")
        assert loss_error < limits[0]
        assert gradient_error < limits[1]
