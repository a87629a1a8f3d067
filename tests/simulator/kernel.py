"""Virtual time, and processes that can be killed or paused between any two callbacks."""

import asyncio
import contextvars
import heapq
import time
from itertools import count

_CURRENT = contextvars.ContextVar("process", default=None)


class Host:
    def __init__(self, name, uptime=0.0):
        self.name, self.uptime = name, uptime
        self.skew = 0.0
        """Of its wall clock."""
        self.is_up = True
        self.processes = []


class Process:
    def __init__(self, host):
        self.host, self.is_alive, self.paused_until = host, True, 0.0
        self.on_death = []
        self.context = contextvars.Context()
        self.context.run(_CURRENT.set, self)
        host.processes.append(self)

    def pause(self, until):
        """A pause is never cut short, as the callbacks that it has put off would still wait for its first end."""
        self.paused_until = max(self.paused_until, until)

    def kill(self):
        if self.is_alive:
            self.is_alive = False
            self.host.processes.remove(self)
            for callback in self.on_death:
                callback()


def current():
    return _CURRENT.get()


class Loop(asyncio.AbstractEventLoop):
    """All of the world's processes share it. `delay` says how long a piece of blocking work takes."""

    def __init__(self, delay):
        self.now, self._delay, self._queue, self._order = 0.0, delay, [], count()
        self._unfinished = set()
        """Kept so that no `finally` of a killed process is run by the garbage collector."""
        self.error = None
        self.used = None
        """Given a Counter: the processor time of each process."""

    def run_until(self, is_done, deadline):
        asyncio._set_running_loop(self)
        while self._queue and self.now < deadline and not is_done():
            when, _, handle = heapq.heappop(self._queue)
            process = handle._context.get(_CURRENT)
            if handle._cancelled or (process and not process.is_alive):
                continue
            if process and process.paused_until > when:
                heapq.heappush(self._queue, (process.paused_until, next(self._order), handle))
                continue
            self.now = max(self.now, when)
            began = time.process_time() if self.used is not None else None
            handle._run()
            if began:
                self.used[process] += time.process_time() - began
            if self.error:
                raise self.error

    def time(self):
        return self.now

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        heapq.heappush(self._queue, (when, next(self._order), handle))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + max(delay, 1e-6), callback, *arguments, context=context)

    def call_soon(self, callback, *arguments, context=None):
        return self.call_at(self.now, callback, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, context=None, **_):
        task = asyncio.Task(coroutine, loop=self, context=context)
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        return task

    def run_in_executor(self, _, work, *arguments):
        """Like a thread, the work is done even if nobody waits for it any more."""
        outcome = self.create_future()

        def run():
            try:
                settle, value = outcome.set_result, work(*arguments)
            except AssertionError:
                raise
            except Exception as error:
                settle, value = outcome.set_exception, error
            if not outcome.done():
                settle(value)

        self.call_later(self._delay(), run)
        return outcome

    def call_exception_handler(self, context):
        self.error = self.error or context.get("exception") or RuntimeError(context["message"])

    def add_signal_handler(self, *_):
        pass

    def get_debug(self):
        return False
