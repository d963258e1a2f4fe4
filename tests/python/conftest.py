import pytest
from hypothesis import settings

import stridewise as sw

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the operator table's full cross")
    parser.addoption("--case", help="run one case of the operator table, as a failure prints it")


@pytest.fixture(autouse=True)
def _restore_settings():
    threads, instruction_set = sw.get_num_threads(), sw.get_instruction_set()
    yield
    sw.set_num_threads(threads)
    sw.set_instruction_set(instruction_set)
    sw.set_batch_invariant(False)


@pytest.fixture(params=sw.instruction_sets())
def _each_instruction_set(request):
    sw.set_instruction_set(request.param)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=1")
