"""Python that must print the same with and without a recording."""

import asyncio
import gc
import inspect
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import weakref

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.ones(1, requires_grad=True).sum().backward()


def shown(function):
    print("=", function.__name__, function(), flush=True)


def variables_of_caller():
    return inspect.currentframe().f_back.f_locals


@shown
def a_frames_variables_stay(rate=0.5, warmup=5):
    settings = variables_of_caller()
    if warmup > 0:
        for name in ("a", "b"):
            dist.all_reduce(torch.ones(len(name)))
    return sorted(settings), settings["rate"]


@shown
def a_snapshot_of_variables_is_not_refreshed(count=1):
    snapshot = locals()
    count += 1
    exec("added = 3")
    if count > 1:
        count += 1
    return snapshot["count"], snapshot.get("added")


@shown
def shared_and_unbound_variables(shared=2):
    def inner():
        nonlocal shared
        if shared > 1:
            shared -= 1

    inner()
    try:
        if late:  # noqa: F821
            late = 1  # noqa: F841
    except UnboundLocalError as error:
        return shared, type(error).__name__


@shown
def keys_are_compared_no_more_often():
    class Key:
        compared = 0

        def __hash__(self):
            return hash("mode")

        def __eq__(self, other):
            Key.compared += 1
            return False

    table = {Key(): 0, "mode": 1}
    if table["mode"]:
        return Key.compared


@shown
def generators_run_and_close_in_order():
    events = []

    def count(limit):
        try:
            while limit > 0:
                limit -= (yield limit) or 1
        except KeyError:
            yield "caught"
        finally:
            events.append("closed")

    first, second = count(5), count(2)
    events += [next(first), first.send(2), first.throw(KeyError()), next(second)]
    del first
    second.close()
    return events


@shown
def coroutines_interleave_alike():
    async def work(name, events):
        for turn in range(2):
            if turn >= 0:
                events.append(name)
            await asyncio.sleep(0)

    async def both(events):
        await asyncio.gather(work("a", events), work("b", events))
        return events

    return asyncio.run(both([]))


@shown
def objects_die_at_once():
    value = torch.ones(1)
    alive = weakref.ref(value)
    gc.disable()
    if value is not None:
        del value
    gc.enable()
    return alive()


@shown
def exceptions_keep_their_chain():
    try:
        try:
            raise KeyError("first")
        finally:
            dist.barrier()
            raise ValueError("second")
    except ValueError as error:
        return repr(error.__context__), [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@shown
def recursion_goes_as_deep():
    def descend(depth):
        try:
            return descend(depth + 1)
        except RecursionError:
            return depth

    return descend(0)


@shown
def recursion_fits_a_small_stack():
    def descend(depth):
        return depth and 1 + descend(depth - 1)

    results = []
    threading.stack_size((256 if sys.version_info >= (3, 11) else 4096) << 10)
    thread = threading.Thread(target=lambda: results.append(descend(900)))
    thread.start()
    thread.join()
    return results


@shown
def a_handler_runs_once_and_may_raise():
    def handler(number, frame):
        raise TimeoutError(number)

    before = signal.signal(signal.SIGTERM, handler)
    try:
        os.kill(os.getpid(), signal.SIGTERM)
        while handler:
            dist.all_reduce(torch.ones(1))
    except TimeoutError as error:
        return before, error.args, signal.signal(signal.SIGTERM, before) is handler


@shown
def wrapped_classes_keep_their_signatures():
    classes = (torch.nn.parallel.DistributedDataParallel, torch.utils.data.DistributedSampler)
    return [inspect.getfullargspec(kind.__init__).args for kind in classes], str(inspect.signature(classes[1]))


@shown
def the_job_has_no_child_of_ours():
    try:
        return os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return None


@shown
def a_forked_child_can_profile():
    def child(results):
        with torch.profiler.profile() as profile:
            torch.ones(3).sum()
        results.put(len(profile.events()))

    context = multiprocessing.get_context("fork")
    process = context.Process(target=child, args=(results := context.SimpleQueue(),))
    process.start()
    process.join()
    return results.get()
