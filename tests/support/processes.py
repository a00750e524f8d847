"""Starting cooperating processes on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys

from tests.conftest import ROOT


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


@contextlib.contextmanager
def started(arguments, environments):
    """One Python for each environment. Any that is left at the end is killed."""
    base = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    processes = [subprocess.Popen(command, env=base | env, cwd=ROOT) for env in environments]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def exit_codes(arguments, environments, timeout=200):
    with started(arguments, environments) as processes:
        return [process.wait(timeout) for process in processes]


def torchrun(world, *arguments):
    host, port = free_addresses(1)[0].split(":")
    options = "--nproc-per-node", world, "--master-addr", host, "--master-port", port
    assert exit_codes(["-m", "torch.distributed.run", *options, *arguments], [{}], 400) == [0]
