"""Every test of torch's version, and every private name of torch's that the recorder relies on."""

import ctypes
import functools
import json
import math
import operator
import os
import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from tracediff._record import errors, objects

_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:3]))
_FOLDER = os.path.dirname(torch.__file__) + os.sep

if _VERSION < (2, 4):
    raise ImportError(f"recording needs torch 2.4 or later, and this is {torch.__version__}")

#: Only then can another thread stop the profiler, which a hung rank needs.
PROFILER_STOPS_FROM_ANY_THREAD = _VERSION >= (2, 7, 1)
#: Before, starting the profiler a second time while any range is open writes into freed memory.
PROFILER_RESTARTS = _VERSION >= (2, 14, 1)
PROFILER_FILTERS_ACTIVITIES = "activity_filter" in (torch._C._autograd._prepare_profiler.__doc__ or "")
#: A nightly or a build from source may differ from the release of its number.
NATIVE_KERNEL_IS_TESTED = _VERSION[:2] in ((2, 11), (2, 16)) and not re.search("dev|git|a0", torch.__version__)
FLIGHT_RECORDER_IS_ON_BY_DEFAULT = _VERSION >= (2, 11)
#: The variables that size the Flight Recorder's buffer. This version prefers the first.
FLIGHT_RECORDER_SIZE_VARIABLES = ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"]
if _VERSION < (2, 8):
    FLIGHT_RECORDER_SIZE_VARIABLES.reverse()


# What is hooked.


class Target(NamedTuple):
    module: str
    #: `function` or `Class.method`.
    name: str
    #: Whether this version should have it. One that is missing all the same is noted in the recording.
    expected: bool = True


_C10D, _DDP = "torch.distributed.distributed_c10d", "torch.nn.parallel.distributed"
_LOADER = "torch.utils.data.dataloader"
INIT_PROCESS_GROUP = Target(_C10D, "init_process_group")
DESTROY_PROCESS_GROUP = Target(_C10D, "destroy_process_group")
SPLIT_GROUP = Target(_C10D, "split_group", _VERSION >= (2, 5))
MAKE_GROUP = Target(_C10D, "_new_process_group_helper")
#: Returns a backend if the group that is being made will be split from the default one.
FIND_SPLIT_SOURCE = Target(_C10D, "_get_split_source")
#: Returns the device that nccl2 is about to connect on.
CHOOSE_NCCL2_DEVICE = Target(_C10D, "_nccl2_device", _VERSION >= (2, 16))
DDP_INIT = Target(_DDP, "DistributedDataParallel.__init__")
DDP_BEFORE_FORWARD = Target(_DDP, "DistributedDataParallel._pre_forward")
DDP_AFTER_FORWARD = Target(_DDP, "DistributedDataParallel._post_forward")
DDP_COMM_HOOK = Target(_DDP, "DistributedDataParallel.register_comm_hook")
DATA_PARALLEL_INIT = Target("torch.nn.parallel.data_parallel", "DataParallel.__init__")
FSDP1_BEFORE_FORWARD = Target("torch.distributed.fsdp.fully_sharded_data_parallel", "_root_pre_forward")
FSDP2_BEFORE_FORWARD = Target("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState._root_pre_forward")
RUN_BACKWARD = Target("torch.autograd", "_engine_run_backward")
_DTENSOR = "torch.distributed.tensor._api" if _VERSION >= (2, 5) else "torch.distributed._tensor.api"
#: Given the context, the local tensor, the mesh, the placements, and whether to broadcast.
DTENSOR_FROM_LOCAL = Target(_DTENSOR, "_FromTorchTensor.forward")
MODULE_CALL = Target("torch.nn.modules.module", "Module.__call__")
OPTIMIZER_STATE = Target("torch.optim.optimizer", "Optimizer.state_dict")
AUTOCAST_ENTER = Target("torch.amp.autocast_mode", "autocast.__enter__")
#: It runs the loss once more, to find the shapes of gradients.
PIPELINE_SHAPES = Target("torch.distributed.pipelining.stage", "PipelineStage._prepare_backward_infra", False)
_CLIP = "torch.nn.utils.clip_grad"
#: The first is behind `clip_grad_norm_` and `clip_grads_with_norm_` alike, where there is such a function.
CLIPPING = (
    Target(_CLIP, "_clip_grads_with_norm_" if _VERSION >= (2, 6) else "clip_grad_norm_"),
    Target(_CLIP, "clip_grad_value_"),
)
ADD_PARAMETER_GROUP = Target("torch.optim.optimizer", "Optimizer.add_param_group")
DISTRIBUTED_SAMPLER_INIT = Target("torch.utils.data.distributed", "DistributedSampler.__init__")
LOADER_INIT = Target(_LOADER, "DataLoader.__init__")
LOADER_LENGTH = Target(_LOADER, "DataLoader.__len__")
LOADER_RESET = Target(_LOADER, "_BaseDataLoaderIter._reset")
LOADER_NEXT_INDEX = Target(_LOADER, "_BaseDataLoaderIter._next_index")
LOADER_NEXT_BATCH = Target(_LOADER, "_BaseDataLoaderIter.__next__")
WORKER_LOOP = Target("torch.utils.data._utils.worker", "_worker_loop")
#: What that loop calls for each batch.
WORKER_FETCH_FUNCTION = "fetch"
#: Each has the methods `capture_begin`, `capture_end` and `replay`.
GRAPH_CLASSES = (
    Target("torch.cuda.graphs", "CUDAGraph"),
    Target("torch.xpu.graphs", "XPUGraph"),
    Target("torch.accelerator.graphs", "Graph"),
)
SYMMETRIC_MEMORY = "torch.distributed._symmetric_memory"
#: Gives the job a handle, through which it communicates without any op.
SYMMETRIC_RENDEZVOUS = Target(SYMMETRIC_MEMORY, "rendezvous", _VERSION >= (2, 6))
WORK_WAIT = Target(_C10D, "Work.wait")
SPAWNED_MAIN = Target("torch.multiprocessing.spawn", "_wrap")
SPAWN_ERROR = Target("torch.multiprocessing.spawn", "ProcessException.__init__")
PROFILER_STARTS = (
    Target("torch.autograd.profiler", "_prepare_profiler"),
    Target("torch.autograd.profiler", "_enable_profiler"),
    Target("torch.autograd", "_enable_profiler_legacy", expected=False),
)


def writes_its_own_messages(code: CodeType) -> bool:
    """`reraise` passes on the message of a DataLoader's worker, and `_check` and `_assert` that of their caller."""
    return code.co_filename.startswith(_FOLDER) and code.co_name not in ("reraise", "_check_with", "_assert")


# Dynamo.

_eval_frame = torch._C._dynamo.eval_frame
#: Sets the function that compiles this thread's frames, and returns the one before.
set_frame_compiler = _eval_frame.set_eval_frame


def exclude_from_dynamo(function: Callable[..., Any]) -> None:
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        strategy = _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)


# Tensors and modules.

#: Within these, an op does not reach the `__torch_function__` or `__torch_dispatch__` of a subclass or a mode.
without_torch_function = torch._C.DisableTorchFunction
without_torch_dispatch = torch._C._DisableTorchDispatch
#: These pass over a property that a subclass of Tensor defines.
shape_of, dtype_of, device_of, grad_fn_of, requires_grad = (
    vars(torch._C.TensorBase)[name].__get__ for name in ("shape", "dtype", "device", "grad_fn", "requires_grad")
)
without_autocast = torch._C._DisableAutocast
gradient_of = vars(torch._C.TensorBase)["grad"].__get__
#: Their buffers are statistics of the batches that a rank saw.
NORMALIZATION = torch.nn.modules.batchnorm._NormBase
#: Runs at the start of every call of a module.
MODULE_CALL_CODE = torch.nn.Module._wrapped_call_impl.__code__
#: What torch's wrappers add to the name of a parameter.
WRAPPER_NAMES = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(\.|$)")


def is_subclass_parameter(tensor: object) -> bool:
    """A parameter of a tensor subclass, such as DTensor, keeps its type and gets a flag."""
    return objects.attributes(tensor).get("_is_param") is True


def version_of(tensor: Any) -> int | None:
    """It grows whenever a tensor is changed in place, except through its `data`."""
    with without_torch_function():
        is_counted = objects.is_a(tensor, torch.Tensor) and not torch._C.TensorBase.is_inference(tensor)
        return int(vars(torch._C.TensorBase)["_version"].__get__(tensor)) if is_counted else None


def norms_of(tensors: Any, order: float) -> Any:
    """Half precision would overflow."""
    is_narrow = order == 2 and tensors[0].element_size() < 4
    return torch._foreach_norm(tensors, order, torch.float32) if is_narrow else torch._foreach_norm(tensors, order)


def random_state() -> bytes:
    """Of the generators that torch uses by default. Those of a GPU are kept on the host."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(device := torch.cuda.current_device()):
        generators.append(torch.cuda.default_generators[device])
    states = [generator.get_state() for generator in generators]
    return b"".join(ctypes.string_at(state.data_ptr(), state.nbytes) for state in states)


def uses_tf32(has_convolutions: bool) -> bool:
    if _VERSION >= (2, 9):
        precisions = [torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision]
        return "tf32" in precisions[: 1 + has_convolutions]
    return bool(torch.backends.cuda.matmul.allow_tf32 or (has_convolutions and torch.backends.cudnn.allow_tf32))


def is_saved(module: object, buffer: str) -> bool:
    unsaved = objects.attributes(module).get("_non_persistent_buffers_set")
    return type(unsaved) is not set or buffer not in unsaved


def children_of(module: object) -> list[tuple[str, Any]]:
    return _registered(module, "_modules")


def parameters_of(module: object) -> list[tuple[str, Any]]:
    return _registered(module, "_parameters")


def buffers_of(module: object) -> list[tuple[str, Any]]:
    return _registered(module, "_buffers")


def has_buffer(module: object, name: str) -> bool:
    table = objects.attributes(module).get("_buffers")
    return type(table) in (dict, OrderedDict) and name in table  # type: ignore[operator]


def _registered(module: object, table_name: str) -> list[tuple[str, Any]]:
    table: Any = objects.attributes(module).get(table_name)
    # A scripted module keeps its tables in C++.
    pairs = table.items() if type(table).__module__ == "torch.jit._script" else objects.items(table)
    return [(name, value) for name, value in pairs if value is not None]


# DTensors.


def _is_dtensor(tensor: object) -> bool:
    return type(tensor) is objects.attributes(sys.modules.get(_DTENSOR)).get("DTensor")


def local_tensor(tensor: Any) -> Any:
    """Any other tensor is its own."""
    return tensor._local_tensor if _is_dtensor(tensor) else tensor


def placements_of(tensor: Any) -> tuple[Any, ...] | None:
    return tuple(tensor._spec.placements) if _is_dtensor(tensor) else None


def place_in_whole(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """A DTensor's shape, and the offset of this rank's piece. None for a partial sum, which is no piece."""
    if not _is_dtensor(tensor) or any(placement.is_partial() for placement in tensor._spec.placements):
        return None
    return _place(tensor._spec)


@functools.lru_cache(maxsize=1024)
def _place(spec: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    utilities = sys.modules[_DTENSOR.rpartition(".")[0] + "._utils"]
    _, offset = utilities.compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements)
    return tuple(spec.shape), tuple(map(int, offset))


def without_pending_collective(tensor: Any) -> Any:
    """The result of a functional collective, or None until the job has waited for it. Any other tensor is its own."""
    functional = objects.attributes(sys.modules.get("torch.distributed._functional_collectives"))
    local = local_tensor(tensor)
    if type(local) is not functional.get("AsyncCollectiveTensor"):
        return local
    return local.elem if local.completed else None


def has_replicas(placements: Any) -> bool:
    return any(type(placement).__name__ == "Replicate" for placement in placements)


def holders_on_mesh(mesh: Any, placements: Any) -> object:
    """A value that is equal on just those ranks that hold the same part, or None if each holds another."""
    if not has_replicas(placements) or (coordinate := mesh.get_coordinate()) is None:
        return None
    axes = zip(placements, coordinate, strict=False)
    return mesh.mesh.tolist(), [None if has_replicas([placement]) else int(index) for placement, index in axes]


# Autograd.

current_autograd_node = torch._C._current_autograd_node
#: How many autograd nodes this thread has made.
autograd_node_count = torch._C._autograd._get_sequence_nr
#: The innermost Python function of a thread that is in a backward pass.
ENGINE_FUNCTION = "_engine_run_backward"


def node_number(node: Any) -> int:
    """What `autograd_node_count` was when the node was made."""
    return int(node._sequence_nr())


def is_in_backward() -> bool:
    """True on the engine's device threads as well."""
    return bool(torch._C._current_graph_task_id() != -1)


# FSDP.

#: The functions that communicate for one unit, with the name under which each holds that unit.
_FSDP_FUNCTIONS = {"unshard": "self", "post_backward": "self", "_post_backward_hook": "handle"}


def fsdp_unit_variable(code: CodeType) -> str | None:
    """The variable that holds the FSDP2 parameter group or FSDP1 handle that a function communicates for, if any."""
    variable = _FSDP_FUNCTIONS.get(code.co_name)
    return variable if variable and code.co_filename.startswith(_FOLDER) else None


def fsdp2_unit_name(unit: Any) -> str | None:
    name: str | None = unit._module_fqn
    return name


def fsdp2_unsharded_parameters(unit: Any) -> Iterator[tuple[str, Any]]:
    for sharded in unit.fsdp_params:
        if (tensor := objects.attributes(sharded).get("_unsharded_param")) is not None:
            yield sharded._param_fqn or "", tensor


def fsdp2_begins_a_pass(state: Any) -> bool:
    return getattr(state._state_ctx, "iter_forward_root", state) is None


def fsdp1_begins_a_pass(state: object) -> bool:
    return objects.attributes(state).get("_is_root") is not False


# Data loaders.


class LoaderIterator(NamedTuple):
    dataset: object
    #: The dataset is read by index.
    is_indexed: bool
    #: The batch sampler, or without one the sampler.
    index_sampler: object
    batches_yielded: int


def loader_iterator(iterator: object) -> LoaderIterator:
    own = objects.attributes(iterator)
    is_indexed = own["_dataset_kind"] == torch.utils.data._DatasetKind.Map
    return LoaderIterator(own["_dataset"], is_indexed, own["_index_sampler"], own["_num_yielded"])


# The dispatcher.


#: Fake and meta tensors have this key, and nothing is sent for them.
META_KEY = torch._C.DispatchKey.Meta
KEYS_AFTER_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


class DispatcherOp(NamedTuple):
    name: str
    parameters: list[str]
    types: list[str]
    redispatch: Callable[..., Any]


def dispatcher_ops(namespace: str) -> Iterator[DispatcherOp]:
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        own, _, name = qualified.partition("::")
        if own == namespace and "." not in name:
            op = getattr(getattr(torch.ops, namespace), name).default
            names, types = ([str(getattr(each, part)) for each in op._schema.arguments] for part in ("name", "type"))
            yield DispatcherOp(name, names, types, op._handle.redispatch_boxed)


def destroy_library(library: Any) -> None:
    library._destroy()


#: No tensor has this key, so only the native kernel calls a kernel that is registered at it.
PYTHON_KERNEL_KEY = "TESTING_ONLY_GenericWrapper"
NATIVE_SYMBOLS = (
    "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12CppSignatureEESt10unique_ptr"
    "INS1_14FunctionSchemaESt14default_deleteIS8_EE",
    "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE",
    "_ZNK3c104impl13OperatorEntry20kernelForDispatchKeyENS_11DispatchKeyE",
    *(f"aoti_torch_get_{part}" for part in ("dim", "sizes", "strides", "dtype", "data_ptr")),
)


def key_number(name: str) -> int:
    return int(torch._C._parse_dispatch_key(name))


@functools.cache
def _symbol(name: str, library: str = "libtorch_cpu.so") -> int:
    """Zero if there is none."""
    with errors.ignoring(OSError, AttributeError):
        loaded = ctypes.CDLL(f"{_FOLDER}lib/{library}", os.RTLD_NOLOAD)
        return ctypes.cast(getattr(loaded, name), ctypes.c_void_p).value or 0
    return 0


def native_symbols() -> list[int]:
    return [_symbol(name) for name in NATIVE_SYMBOLS]


def address_of(bound: object) -> int:
    """Of the C++ object inside one of pybind11's, which follows Python's own header."""
    return ctypes.c_void_p.from_address(id(bound) + object.__basicsize__).value or 0


def native_backend_count(process_group: Any, device: Any) -> tuple[int, int] | None:
    backend = process_group._get_backend(device)
    name = type(backend).__name__
    library = {"ProcessGroupGloo": "libtorch_cpu.so", "ProcessGroupNCCL": "libtorch_cuda.so"}.get(name)
    if library is None or type(backend) is not getattr(torch._C._distributed_c10d, name):
        return None
    function = _symbol(f"_ZN4c10d{len(name)}{name}25getSequenceNumberForGroupEv", library)
    return (function, address_of(backend)) if function else None


class Readers(NamedTuple):
    """What the native kernel reads a call with. None of these may be a Python function."""

    without_torch_function: Any
    shape_of: Any
    dtype_of: Any
    device_of: Any
    dtype_names: dict[Any, str]
    #: Steps that lead from a boxed reduce op to its number.
    reduce_op_number: list[Any]
    reduce_op_names: dict[int, str]
    unbox_group: Any
    current_autograd_node: Any
    #: Steps that lead from a set of dispatch keys to a number that stands for it.
    keys_number: list[Any]
    keys_after_ours: Any
    meta_key: Any
    device_keys: dict[Any, int]


def readers() -> Readers:
    ops = torch.distributed.ReduceOp
    has_bits = hasattr(torch._C.DispatchKeySet, "raw_repr")
    if hasattr(ops, "unbox"):
        reduce_op_number = [ops.unbox, operator.attrgetter("op"), int]
    else:
        reduce_op_number = [operator.methodcaller("op"), int] if _VERSION >= (2, 9) else []
    return Readers(
        without_torch_function,
        shape_of,
        dtype_of,
        device_of,
        {value: str(value) for value in list(vars(torch).values()) if type(value) is torch.dtype},
        reduce_op_number,
        {int(value): name for name, value in ops.RedOpType.__members__.items()},
        torch.distributed.ProcessGroup.unbox,
        current_autograd_node,
        [operator.methodcaller("raw_repr")] if has_bits else [operator.methodcaller("__repr__"), hash, abs],
        KEYS_AFTER_BACKEND_SELECT,
        META_KEY,
        {key: int(key) for key in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)},
    )


# Process groups.


class RegisteredGroup(NamedTuple):
    ranks: tuple[int, ...]
    description: str
    #: Such as `cpu:gloo,cuda:nccl`.
    backends: str
    #: The Flight Recorder's hook numbers its calls, with one count for all its backends.
    has_flight_hook: bool


def group_named(name: str) -> Any:
    names = torch.distributed.distributed_c10d._world.pg_names
    return next((group for group, own in list(names.items()) if own == name), None)


def registered_group(name: str) -> RegisteredGroup | None:
    world, group = torch.distributed.distributed_c10d._world, group_named(name)
    if (ranks := world.pg_group_ranks.get(group)) is None:
        return None
    backends = world.pg_backend_config.get(group, "")
    hooked = hasattr(type(world), "pg_flight_recorder_hooks") and group in world.pg_flight_recorder_hooks
    return RegisteredGroup(tuple(ranks), getattr(group, "group_desc", ""), backends, hooked)


class BackendState(NamedTuple):
    #: Seconds after which it gives up on a call. A job can change this at any time.
    timeout: float = math.inf
    has_timed_out: bool = False


def backend_state(process_group: Any, device: Any) -> BackendState:
    state = BackendState()
    # A backend need not have options, and only NCCL's keep their error.
    with errors.ignoring(RuntimeError, AttributeError):
        backend = process_group._get_backend(device)
        state = BackendState(backend.options._timeout.total_seconds() or math.inf)
        if device.type != "cpu":
            state = BackendState(state.timeout, backend.get_error().name == "TIMEOUT")
    return state


def backend_name(process_group: Any, device: Any) -> str:
    """Empty if the group has no backend for the device."""
    with errors.ignoring(RuntimeError, AttributeError):
        return str(process_group._get_backend(torch.device(device)).name()).lower()
    return ""


def backend_count_steps(device: Any) -> list[Callable[[Any], Any]]:
    return [operator.methodcaller("_get_backend", device), operator.methodcaller("_get_sequence_number_for_group")]


def backend_call_count(process_group: Any, device: Any) -> int | None:
    backend_of, count_of = backend_count_steps(device)
    with errors.ignoring(RuntimeError, AttributeError):
        return int(count_of(backend_of(process_group))) % (1 << 31)
    return None


# The Flight Recorder.


def is_skipped_by_flight_hook(backend: str) -> bool:
    """For a backend as a group's configuration names it. These number and record their own calls."""
    return backend in getattr(torch.distributed.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", ("nccl", "xccl"))


def flight_recorder_dump(backend: str) -> bytes | None:
    c10d = torch._C._distributed_c10d
    own = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace", "xccl": "_dump_xccl_trace"}.get(backend)
    # Which of these exist, and with which arguments, differs from version to version.
    with errors.ignoring(AttributeError, TypeError):
        if own is not None:
            return bytes(getattr(c10d, own)(includeStackTraces=False))
        if backend:
            return bytes(c10d._dump_fr_trace(includeStackTraces=False, backend=backend))
    return None


def flight_hook_count(group_name: str, backends: list[str]) -> int:
    """The hook's count for a group that was in use before recording began. It shows only in a dump."""
    dumps = [pickle.loads(dump) for dump in map(flight_recorder_dump, backends) if dump]
    entries = [entry for dump in dumps for entry in dump["entries"] if entry["process_group"][0] == group_name]
    return max((entry["collective_seq_id"] for entry in entries), default=0)


# The profiler.


def profiler_is_in_use() -> bool:
    return bool(torch.autograd._profiler_enabled())


def start_profiler(every_op: bool) -> None:
    api = torch._C._profiler
    threads = api._ExperimentalConfig(profile_all_threads=True)
    config = api.ProfilerConfig(api.ProfilerState.KINETO, every_op, False, False, False, False, threads)
    activities = {api.ProfilerActivity.CPU}
    scopes = set() if every_op else {api.RecordScope.BACKWARD_FUNCTION, api.RecordScope.USER_SCOPE}
    # Unfiltered, the CPU's activities include the calls of CUDA's runtime, for which Kineto attaches CUPTI for good.
    only_ops = [{api.ProfilerActivity.CPU: {"CPU_OP", "USER_ANNOTATION"}}] if PROFILER_FILTERS_ACTIVITIES else []
    torch._C._autograd._prepare_profiler(config, activities, *only_ops)
    torch._C._autograd._enable_profiler(config, activities, scopes)


def stop_profiler(metadata: dict[str, object]) -> Any:
    for key, value in metadata.items():
        torch.autograd._add_metadata_json(key, json.dumps(value))
    return torch._C._autograd._disable_profiler()
