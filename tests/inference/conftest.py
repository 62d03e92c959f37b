import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def _limit_blas_threads():
    # Multithreaded BLAS is far slower on these small matrices when the cores are busy.
    with threadpool_limits(1):
        yield
