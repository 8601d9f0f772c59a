import pytest
from servers import SERVERS


@pytest.fixture(scope="session")
def started():
    """The servers that are running, which stay up for all their tests."""
    running = {}
    yield running
    for steps, _ in running.values():
        next(steps, None)


@pytest.fixture
def server(request, started, tmp_path_factory):
    if request.param not in started:
        steps = SERVERS[request.param](tmp_path_factory.mktemp(request.param))
        started[request.param] = steps, next(steps)
    _, found = started[request.param]
    yield found
    assert not found.leftovers()
