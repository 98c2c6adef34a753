"""Run a server in a container, with the same controls as `LocalProcess`."""

import contextlib
import functools

from docker.errors import DockerException
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient

from tests.support.process import HOST

# The reaper would listen on every interface, and each container is removed by its owner anyway.
testcontainers_config.ryuk_disabled = True


@functools.cache
def docker_answers():
    try:
        with contextlib.closing(DockerClient(timeout=10).client) as client:
            return client.ping()
    except (DockerException, OSError):
        return False


class Container:
    def __init__(self, image, command, stop_signal, *, env, inner_port, port):
        self._container = DockerContainer(image, command=command, env=env)
        # Docker would publish on every interface, and on another port after each restart.
        self._container.ports[f"{inner_port}/tcp"] = (HOST, port)
        self._stop_signal = stop_signal
        self._created = None

    def start(self):
        if self._created is None:
            self._created = self._container.start().get_wrapped_container()
        else:
            self._created.start()

    def running(self):
        if self._created is None:
            return False
        self._created.reload()
        return self._created.status == "running"

    def stop(self):
        if self.running():
            self._created.kill(self._stop_signal.name)
            self._created.wait()

    def remove(self):
        self._container.stop()

    def log(self):
        return self._created.logs().decode(errors="replace")
