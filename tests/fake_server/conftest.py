from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fake_server.fake import Server


@pytest.fixture
def server():
    server = Server()
    yield server
    server.shut_down()


@pytest.fixture
def threads(server):
    with ThreadPoolExecutor(64, thread_name_prefix="caller") as executor:
        yield executor
        server.shut_down()
