import pytest

from tests.cli.conftest import expect, xrun  # noqa: F401
from tests.engine.distributed.conftest import python  # noqa: F401
from tests.release.scripted import write_scripted
from tests.serve.served import Served


@pytest.fixture
def serve():
    """`serve(model, defaults=..., server=..., **engine_options)` starts a server for one test."""
    started = []

    def start(*arguments, **options):
        started.append(Served(*arguments, **options))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """It reasons "Hm" and answers "It is blue.", or calls `weather` if it is offered tools."""
    return write_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def agent(scripted):
    """A server of that model, which also takes images. Tests share it."""
    yield (served := Served(scripted, vision=True))
    served.close()


@pytest.fixture(scope="module")
def llama(tiny):
    """A server of the model that `expect` and `xrun` use. Tests share it."""
    yield (served := Served(tiny("llama")))
    served.close()
