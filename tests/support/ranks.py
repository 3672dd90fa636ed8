"""Gloo processes on loopback that start once, and then run one function after another."""

import datetime
import multiprocessing
import os
import warnings

import torch
import torch.distributed as dist

from ascend_attn import devices
from support.strict import strict

_PATIENCE_S = 120


def _serve(rank, size, rendezvous, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "ascend-attn runs CPU tensors")
    dist.init_process_group(
        "gloo",
        init_method=rendezvous.as_uri(),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=_PATIENCE_S),
    )
    with devices.using(strict(cube_cores=2, vector_cores=2)):  # Idle cores take time here too.
        while True:
            function, args = pipe.recv()
            try:
                pipe.send(function(*args))
            except Exception as error:
                pipe.send(error)


class Ranks:
    def __init__(self, size, folder):
        # The server imports once what each rank would, and holds no threads for a fork to lose.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["ascend_attn.distributed"])
        pipes = [context.Pipe() for _ in range(size)]
        self._pipes = [ours for ours, _ in pipes]
        self._processes = [
            context.Process(target=_serve, args=(rank, size, folder / "store", theirs), daemon=True)
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process in self._processes:
            process.start()

    def run(self, function, *args):
        """Each rank's result, or the exception that it raised."""
        for pipe in self._pipes:
            pipe.send((function, args))
        if not all(pipe.poll(_PATIENCE_S) for pipe in self._pipes):
            self.stop()
            raise AssertionError("a rank hangs")
        return [pipe.recv() for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()
