"""Ranks in real processes, which serve one test after another."""

import multiprocessing.connection

import pytest

PATIENCE_SECONDS = 300


class Job:
    def __init__(self):
        self.ranks = {}  # each one's pipe, and its process

    def launch(self, context, count, serve, *args):
        """Each rank runs `serve(rank, *args, pipe)`."""
        for rank in range(count):
            near, far = context.Pipe()
            self.ranks[near] = context.Process(target=serve, args=(rank, *args, far))
            self.ranks[near].start()
            far.close()

    def send(self, message):
        for pipe in self.ranks:
            pipe.send(message)

    def expect_no_failure(self, survivors=None):
        waiting = list(self.ranks)[:survivors]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
            if failure := ready[0].recv() if ready else "the ranks are deadlocked":
                self.end()  # the others may be stuck in a collective
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def end(self):
        while self.ranks:
            process = self.ranks.popitem()[1]
            process.kill()
            process.join()
