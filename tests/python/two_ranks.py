"""Runs a test on both ranks of a gloo group. The two processes serve every test, and talk over the loopback alone."""

import atexit
import contextlib
import datetime
import functools
import multiprocessing
import multiprocessing.connection
import os
import runpy
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

PATIENCE_SECONDS = 120
_load = functools.cache(runpy.run_path)


def _serve(rank, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    with contextlib.suppress(EOFError):
        while True:
            file, name, arguments = pipe.recv()
            try:
                test = _load(file)[name].__wrapped__
                torch.manual_seed(0)
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "slimgrad")
                    test(**arguments)
                pipe.send(None)
            except BaseException:
                pipe.send(f"On rank {rank}:\n{traceback.format_exc()}")


class _Ranks:
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        context = multiprocessing.get_context("spawn")
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, f"{self.folder.name}/store", theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.stop)

    def first_failure(self, request):
        for pipe in self.pipes:
            pipe.send(request)
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
            if not ready:
                return f"A rank gave no answer in {PATIENCE_SECONDS} s."
            try:
                if failure := ready[0].recv():
                    return failure
            except (EOFError, ConnectionError):
                return f"Rank {self.pipes.index(ready[0])} crashed."
            waiting.remove(ready[0])
        return None

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_ranks = functools.cache(_Ranks)


def on_two_ranks(test):
    """Goes under `parametrize`. The arguments must pickle, and pytest doesn't explain a failed `assert` there."""

    @functools.wraps(test)
    def run(**arguments):
        if failure := _ranks().first_failure((test.__code__.co_filename, test.__name__, arguments)):
            _ranks().stop()  # the other rank may be waiting in a collective
            _ranks.cache_clear()
            pytest.fail(failure, pytrace=False)

    return run
