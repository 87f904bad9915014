from contextlib import contextmanager

import pytest

from tests.support.servers import serve


@pytest.fixture(scope="session")
def serve_through_volta():
    """Serves a model on our kernels. Yields the server, and a launch counter."""

    @contextmanager
    def start(model, *arguments):
        with serve(
            model,
            *("--attention-backend=VOLTA", "--dtype=float16", "--enforce-eager"),
            "--worker-extension-cls=tests.attention.probe.LaunchCounter",
            *arguments,
            env={"VLLM_SERVER_DEV_MODE": "1"},
        ) as server:

            def take_launch_counts():
                return server.call_workers("take_launch_counts")[0]

            take_launch_counts()
            yield server, take_launch_counts

    return start
