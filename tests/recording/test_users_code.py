"""The recorder calls none of the user's code, and loses none of the job's exceptions."""

import sys

import pytest
import torch

import tracediff
from tests.support.programs import program
from tests.support.ranks import wait_until
from tests.support.verdicts import assert_quiet, verdict

#: Counts every call of a function in the job's own file, and looks at every attribute that is asked of its objects.
COUNTED = """
import collections, hashlib, random
import numpy
calls = collections.Counter()
def counted(kind):
    def counting(name, method):
        def call(self, *args, **kwargs):
            asked = args[:1] if name in ("__getattr__", "__getattribute__") else ()
            calls[(kind.__name__, name, *asked)] += 1
            return method(self, *args, **kwargs)
        return call
    for name in "len iter getitem hash eq bool repr str getattr getattribute".split():
        if callable(getattr(kind, f"__{name}__", None)):
            setattr(kind, f"__{name}__", counting(f"__{name}__", getattr(kind, f"__{name}__")))
    return kind

@counted
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return {"x": torch.randn(8) + random.random() + numpy.random.rand() + rank}

@counted
class Shuffled:
    def __iter__(self):
        yield from torch.randperm(24).view(6, 4).tolist()
    def __len__(self):
        return sum(1 for _ in self)

@counted
class Layer(nn.Linear):
    pass

@counted
class Optimizer(torch.optim.SGD):
    pass

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(8, 8), nn.Dropout(0.3), Layer(8, 8))
    def forward(self, x):
        return {"loss": self.layers(x).pow(2).mean()}

torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
"""
RESULTS = """
print("=", sorted(calls.items()))
for weight in model.parameters():
    print("=", (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).detach().view(torch.int32).tolist())
states = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
print("=", hashlib.sha256(repr(states).encode()).hexdigest(), numpy.random.get_state()[2])
dist.barrier()
"""
LOOP = """
optimizer = Optimizer(model.parameters(), lr=0.1)
for epoch in range(2):
    for batch in torch.utils.data.DataLoader(Data(), batch_sampler=Shuffled()):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
"""
LIBRARIES = {
    "ddp": "model = counted(type('Wrapper', (DDP,), {}))(Model())" + LOOP,
    "fsdp2": """
from torch.distributed.fsdp import fully_shard
model, mesh = Model(), dist.device_mesh.init_device_mesh("cpu", (world,))
fully_shard(model.layers[0], mesh=mesh), fully_shard(model, mesh=mesh)
"""
    + LOOP,
    "transformers": """
from transformers import Trainer, TrainingArguments
model = Model()
arguments = TrainingArguments("out", use_cpu=True, num_train_epochs=2, per_device_train_batch_size=4, disable_tqdm=True)
Trainer(model, arguments, train_dataset=Data(), optimizers=(Optimizer(model.parameters(), lr=0.1), None)).train()
""",
    "pytorch_lightning": """
import pytorch_lightning as pl
class Module(Model, pl.LightningModule):
    def training_step(self, batch, step):
        return self(**batch)
    def configure_optimizers(self):
        return Optimizer(self.parameters(), lr=0.1)
model = Module()
trainer = pl.Trainer(accelerator="cpu", devices=world, strategy="ddp", max_epochs=2, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(Data(), batch_size=4, shuffle=True))
""",
}


def results(job):
    return [line for line in job.logs().splitlines() if line.startswith("=")]


@pytest.mark.parametrize("library", LIBRARIES)
def test_weights_random_state_and_calls_into_the_users_objects_are_the_same(ranks, library):
    if library not in ("ddp", "fsdp2"):
        pytest.importorskip(library)
    if library == "fsdp2" and torch.__version__ < "2.8":
        pytest.skip("FSDP does not run on the CPU")
    source = program(COUNTED + LIBRARIES[library] + RESULTS)
    plain = ranks(source, 2, record=None).succeed()
    recorded = ranks(source, 2, record={"checksum_every": 1}).succeed()
    assert len(results(plain)) == 12 and "('Data', '__getitem__')" in results(plain)[0]
    assert [line.split("), (") for line in results(recorded)] == [line.split("), (") for line in results(plain)]
    report = tracediff.analyze(recorded.traces)
    assert_quiet(report)
    assert report.ranks["optimizer_steps"].min() >= 6 and "tracediff" not in recorded.logs()


def test_the_length_that_a_sampler_asked_for_is_overheard(ranks):
    body = """
    from torch.utils.data import DataLoader, DistributedSampler
    class Data:
        __len__, __getitem__ = lambda self: 10, lambda self, index: index
    data = Data()
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    for _ in zip(range(len(loader)), loader):
        dist.barrier()
    """
    report = tracediff.analyze(ranks(program(body)).succeed().traces)
    assert report.samples.select("dataset_length", "repeated").rows() == [(10, 2)] * 3


def test_modes_and_subclasses_see_nothing_of_the_recorder(ranks):
    body = """
    from torch.utils._python_dispatch import TorchDispatchMode
    seen = []
    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "__name__", ""))
            return function(*args, **kwargs or {})
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function) * (function.namespace == "aten"))
            return function(*args, **kwargs or {})
    class Odd(torch.Tensor):
        shape = dtype = device = grad_fn = property(lambda self: seen.append("property"))
    model = DDP(Net())
    optimizer = sgd(model)
    with Functions(), Ops():
        sum(model(x)).backward()
        optimizer.step()
    dist.group.WORLD.allreduce([x.as_subclass(Odd)]).wait()
    print("=", seen)
    """
    plain = ranks(program(body), 1, record=None).succeed()
    recorded = ranks(program(body), 1, record={"checksum_every": 1}).succeed()
    assert results(recorded) == results(plain) != [] and "tracediff" not in recorded.logs()


def test_an_exception_is_recorded_without_its_own_methods(run):
    body = """
    class Loud(Exception):
        def __str__(self):
            print("= asked")
            return "text"
        args = property(lambda self: print("= asked"))
    sys.excepthook = lambda *_: None
    raise Loud("plain", Loud())
    """
    job = run(program(body), [sys.executable, "job.py"], environment={"RANK": "0", "WORLD_SIZE": "1"})
    assert (job.wait(), "= asked" in job.output(), "raised Loud: plain" in job.output()) == (1, False, True)


TIMER = "signal.signal(signal.SIGALRM, {})\n    arm = lambda: signal.setitimer(signal.ITIMER_REAL, 0.003)"
INTERRUPTIONS = {
    "partial": TIMER.format("functools.partial(interrupt, OSError)"),
    "callable": TIMER.format("type('Handler', (), {'__call__': lambda *_: interrupt(RuntimeError)})()"),
    "removes-itself": TIMER.format("0").replace(
        "lambda: ", "lambda: signal.signal(14, lambda *_: [signal.signal(14, 1), interrupt(AttributeError)]) * 0 or "
    ),
    "another-thread": "inject = ctypes.pythonapi.PyThreadState_SetAsyncExc\n"
    "    thread, kind = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(ValueError)\n"
    "    arm = lambda: threading.Timer(0.02, inject, (thread, kind)).start()",
}


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_no_exception_of_the_jobs_is_lost_and_no_call_is_miscounted(ranks, interruption):
    body = f"""
    import ctypes, functools, signal, threading
    def interrupt(kind, *_):
        raise kind("time is up")
    {INTERRUPTIONS[interruption]}
    backend = dist.group.WORLD._get_backend(x.device)
    def reduce():
        # The recorder looks for this variable, which has no value yet.
        if backend or unset:
            dist.group.WORLD.allreduce([x]).wait()
        unset = True
    for trial in range(60):
        try:
            arm()
            for _ in range(20_000):
                reduce()
            sys.exit("the exception was lost")
        except (OSError, RuntimeError, AttributeError, ValueError):
            pass
    print("=", backend._get_sequence_number_for_group())
    """
    job = ranks(program(body), 1).succeed()
    assert "tracediff" not in job.logs()
    issued = tracediff.analyze(job.traces).collectives.filter(state="rejected").height
    assert results(job) == [f"= {tracediff.analyze(job.traces).collectives.height - issued}"]


def test_a_thread_that_trains_a_model_of_its_own_is_no_part_of_the_rank(ranks):
    body = """
    import threading
    model, probe = DDP(Net()), Net()
    optimizer, own, entered = sgd(model), sgd(probe), threading.Semaphore(0)
    def pause(gradient):
        entered.release()
        time.sleep(0.02 * rank)
    def train_probe():
        while True:
            loss = sum(probe(x))
            loss.register_hook(pause)
            loss.backward()
            own.step()
            time.sleep(0.01)
    threading.Thread(target=train_probe, daemon=True).start()
    for step in range(20):
        entered.acquire()
        sum(model(x)).backward()
        optimizer.step()
    dist.barrier() if rank == 1 else dist.all_reduce(x)
    """
    # A mismatch needs no stall, and a slow start must not count as one.
    job = ranks(program(body), record={"stall_after": 300})
    report = wait_for_fault(job)
    assert (verdict(report), report.ranks["optimizer_steps"].to_list()) == ([("op-mismatch", [1])], [20] * 3)
    assert report.findings[0].step == 20


def wait_for_fault(job):
    """For a job that never falls idle."""

    def faulty():
        report = len(list(job.traces.glob("*.tdj"))) == len(job.processes) and tracediff.analyze(job.traces)
        return report and report.status == "faulty" and report.ranks["collectives"].n_unique() == 1 and report

    return wait_until(faulty, job.logs)
