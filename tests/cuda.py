"""A simulated CUDA device. It is no GPU: it shows placement, host reads and memory, but no speed.

Its tensors live on the CPU, or with `meta` on the meta device, and their storages carry a tag. To
our code, and to transformers, a tagged tensor is on "cuda". An operation that mixes tagged and
untagged tensors fails, as it would on a GPU. DeepSpeed runs as it is, and takes the simulated
device for its own.
"""

import math
import sys
import threading
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ray_rlhf.core import hardware
from ray_rlhf.kernels import grouped_mm
from ray_rlhf.models.attention import flash
from ray_rlhf.models.quantization import layers as quantized_layers
from ray_rlhf.training.collectives import LOOPBACK, init_process_group

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}
_READS |= {aten.is_nonzero, aten.item}  # within a custom operator, these are not decomposed
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ON_DEVICE = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}
# These operators choose a kernel by the device, so the device runs their Python and sees inside.
_CHOOSERS = {
    torch.ops.ray_rlhf.grouped_mm.default: grouped_mm.choose_and_multiply,
    torch.ops.ray_rlhf.quantized_matmul.default: quantized_layers.choose_and_multiply,
}


class _OfThread(threading.local):
    moving = False  # or where a tensor is being moved to


class Device:
    def __init__(self, meta, capacity):
        self.meta, self.capacity = meta, capacity
        self.backing = torch.device("meta" if meta else "cpu")
        self.held = self.peak = 0  # bytes
        self.reads = self.captures = self.replays = self.compilations = 0
        self.recording = None  # the operations of the graph being captured
        self.forbids_reads = self.in_compiled_code = False
        self.thread = _OfThread()
        self.generators = weakref.WeakSet()
        # Given what makes a traced graph runnable, it returns a back end for torch.compile.
        self.backend = lambda runnable: aot_autograd(
            fw_compiler=runnable,
            keep_inference_input_mutations=True,  # as Inductor does
        )

    def tag(self, tensor):
        storage = tensor.untyped_storage()
        if not on_device(tensor):
            if self.held + storage.nbytes() > self.capacity and not _called_by_deepspeed():
                raise torch.OutOfMemoryError("the simulated device is full")
            size = storage.simulated = [storage.nbytes()]
            self._count(size[0])
            weakref.finalize(storage, lambda: self._count(-size[0]))
        return tensor

    def resize(self, storage, size, usual=torch.UntypedStorage.resize_):
        if counted := getattr(storage, "simulated", None):
            self._count(size - counted[0])
            counted[0] = size
        return usual(storage, size)

    def read(self):
        self.reads += 1
        self.synchronize()

    def synchronize(self):
        if self.forbids_reads or self.recording is not None:
            raise RuntimeError("called a synchronizing CUDA operation")

    def _count(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def _leaves(node):
    """Many times as fast as torch's own."""
    if isinstance(node, dict):
        node = list(node.values())
    if isinstance(node, list | tuple):
        return [leaf for child in node for leaf in _leaves(child)]
    return [node]


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "simulated")


@contextmanager
def simulated_cuda(gib=math.inf, meta=False, claims_gib=80.0):
    """It runs out of memory at `gib`, and tells `auto` that it has `claims_gib`."""
    if not dist.is_initialized():
        init_process_group(dist.HashStore(), 0, 1, LOOPBACK)
    device, run_backward = Device(meta, gib * 2**30), torch.autograd._engine_run_backward

    def backward_pass(*args, **kwargs):  # torch leaves a function mode on its way here
        with _Functions(device):
            return run_backward(*args, **kwargs)

    def hook(hooks, pack, unpack, set_up=torch.autograd.graph.saved_tensors_hooks.__init__):
        def pack_on_device(tensor):  # and it is called from within one
            with _Functions(device):
                return pack(tensor)

        set_up(hooks, pack_on_device, unpack)

    def run_thread(thread, run=threading.Thread.run):  # torch's modes are a thread's own
        with _Functions(device), _Operations(device):
            run(thread)

    class Generator(torch.Generator):
        def __new__(cls, target="cpu"):
            return super().__new__(cls)

        def __init__(self, target="cpu"):
            if torch.device(target).type == "cuda":
                device.generators.add(self)

    total = min(gib, claims_gib) * 2**30
    replaced = {
        (hardware, "device"): lambda: CUDA,
        (hardware, "probe"): lambda allowed=True: hardware.Hardware(True, True, 1, claims_gib),
        (threading.Thread, "run"): run_thread,
        (torch, "Generator"): Generator,
        (torch.autograd, "_engine_run_backward"): backward_pass,
        (torch.autograd.graph.saved_tensors_hooks, "__init__"): hook,
        (torch.UntypedStorage, "resize_"): lambda storage, size: device.resize(storage, size),
        (torch.cuda, "get_device_capability"): lambda *_: (9, 0),
        (torch.cuda, "mem_get_info"): lambda *_: (total - device.held, total),
        (torch, "compile"): partial(_compile, device),
        (torch.cuda, "CUDAGraph"): lambda: _Graph(device),
        (torch.cuda, "graph"): lambda graph, **_: graph.capturing(),
        (torch.cuda, "graph_pool_handle"): lambda: (0, 1),
        (torch.cuda, "get_device_name"): lambda *_: "a simulated CUDA device",
        (torch.cuda, "set_sync_debug_mode"): lambda mode: setattr(
            device, "forbids_reads", mode == "error"
        ),
    }
    with ExitStack() as stack:
        for (owner, name), value in replaced.items():
            stack.enter_context(patch.object(owner, name, value))
        # Or a parameter that moves to the meta device would become another object.
        stack.enter_context(
            patch.object(torch.__future__, "_swap_module_params_on_conversion", meta)
        )
        stack.callback(flash._passes.cache_clear)
        stack.enter_context(_Functions(device))
        stack.enter_context(_Operations(device))
        yield device


class _Functions(TorchFunctionMode):
    """Answers where a tensor is, and takes over whatever names a device."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name, device = kwargs or {}, getattr(func, "__name__", ""), self.device
        if name == "__get__" and (asked := getattr(func.__self__, "__name__", "")) in _ON_DEVICE:
            shown = on_device(args[0]) and not _called_by_deepspeed()
            return _ON_DEVICE[asked] if shown else func(*args)
        if name in ("to", "cpu") and isinstance(args[0], torch.Tensor):
            return self._to(func, *args, **kwargs)
        if name in ("tolist", "numpy") and on_device(args[0]) and not _called_by_deepspeed():
            assert name == "tolist", "numpy() of a tensor on the device"
            return self._moved(args[0], False).tolist()
        if name == "new_tensor" and on_device(args[0]):
            return self._moved(torch.tensor(args[1], dtype=args[0].dtype), True)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            if name in ("tensor", "as_tensor"):
                return self._moved(func(*args, **kwargs | {"device": "cpu"}), True)
            with patch.object(device.thread, "moving", "to the device"):
                return func(*args, **kwargs | {"device": device.backing})
        if (generator := kwargs.get("generator")) and not _called_by_deepspeed():
            there = any(on_device(one) for one in args if isinstance(one, torch.Tensor))
            assert there == (generator in device.generators), "a generator of another device"
        return func(*args, **kwargs)

    def _to(self, func, tensor, *args, copy=False, **kwargs):
        if func.__name__ == "cpu":
            target, dtype = torch.device("cpu"), None
        elif args and isinstance(args[0], torch.Tensor):
            target, dtype = CUDA if on_device(args[0]) else args[0].device, args[0].dtype
        else:
            target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        moves = target is not None and (target.type == "cuda") != on_device(tensor)
        if moves and not _called_by_deepspeed():
            return self._moved(tensor.to(dtype or tensor.dtype), target.type == "cuda")
        return tensor.to(dtype or tensor.dtype, copy=copy)

    def _moved(self, tensor, there):
        self.device.synchronize() if there else self.device.read()
        if self.device.meta and not there:
            return torch.full(tensor.shape, 1, dtype=tensor.dtype)
        with patch.object(
            self.device.thread, "moving", "to the device" if there else "to the host"
        ):
            return _Copy.apply(tensor, self.device, there)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, there):
        ctx.device, ctx.there = device, there
        return tensor.to(device.backing, copy=True)

    @staticmethod
    def backward(ctx, upstream):
        with patch.object(
            ctx.device.thread, "moving", "to the host" if ctx.there else "to the device"
        ):
            return upstream.clone(), None, None


class _Operations(TorchDispatchMode):
    """Tags what an operation on the device makes, and counts the reads by the host."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _CHOOSERS:
            with (
                torch._C._EnableTorchFunction(),
                _Functions(self.device),
                self,
                patch.object(self.device, "in_compiled_code", False),
            ):
                return _CHOOSERS[func](*args)
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        device, kind = self.device, func.overloadpacket
        tensors = [one for one in _leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        # Tracing sees CPU tensors, so compiled code does not name the device for a new tensor.
        there = any(map(on_device, tensors)) or (device.in_compiled_code and not tensors)
        if kind is aten.copy_:
            if on_device(args[1]) and not on_device(args[0]):
                device.read()
            there = on_device(args[0])
        elif there and not device.thread.moving:
            # Within a composite operation, torch makes its own tensors on the meta device.
            strays = [one for one in tensors if one.dim() and not (on_device(one) or one.is_meta)]
            indices = _leaves(args[1]) if kind in _INDEXING else []
            strays = [one for one in strays if not any(one is index for index in indices)]
            if strays and not _called_by_deepspeed():
                raise AssertionError(f"{func} was given tensors on the CPU and on the device")
            if kind in _READS or any(
                one is not None and one.dtype == torch.bool for one in indices
            ):
                device.read()
                if device.meta:
                    return True
        outputs = (_remembered if device.meta and there else _plainly)(func, args, kwargs)
        if device.thread.moving:
            there = device.thread.moving == "to the device"
        if there or (not tensors and _called_by_deepspeed()):
            for one in _leaves(outputs):
                if isinstance(one, torch.Tensor):
                    device.tag(one)
        if there and device.recording is not None and not device.meta:
            device.recording.append((func, args, kwargs, outputs))
        return outputs


def _plainly(func, args, kwargs):
    return func(*args, **kwargs)


def _remembered(func, args, kwargs, known={}):  # noqa: B006
    """Meta kernels are slow, and each block repeats those of the first."""
    if func.is_view or func is aten._unsafe_view.default:
        return func(*args, **kwargs)
    if func._schema.is_mutable and func.overloadpacket.__name__.endswith("_"):
        return args[0] if func._schema.returns else None
    if "out" in kwargs:
        return kwargs["out"]
    key = func, *map(_signature, _leaves((args, kwargs)))
    if key in known:
        shape, stride, dtype = known[key]
        return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    if isinstance(output := func(*args, **kwargs), torch.Tensor):
        known[key] = _signature(output)
    return output


def _signature(one):
    return (one.shape, one.stride(), one.dtype) if isinstance(one, torch.Tensor) else one


class _Graph:
    """As a CUDA graph does, it repeats the same operations on the same memory, with no Python."""

    def __init__(self, device):
        self.device, self.operations = device, []

    @contextmanager
    def capturing(self):
        self.device.captures += 1
        with patch.object(self.device, "recording", self.operations):
            yield

    def replay(self):
        self.device.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for func, args, kwargs, outputs in self.operations:
                if not func.is_view:
                    found = func(*args, **kwargs)
                    for old, new in zip(_leaves(outputs), _leaves(found), strict=True):
                        old.copy_(new)


def _compile(device, function, real=torch.compile, **options):
    """Dynamo and AOTAutograd trace for real, with the simulation off. Inductor needs a GPU, so the
    traced operations then run one by one on the simulated device.
    """

    def on_the_device(graph, _):
        def run(*inputs):
            with (
                _disable_current_modes(),
                _Functions(device),
                _Operations(device),
                patch.object(device, "in_compiled_code", True),
            ):
                return graph(*inputs)

        device.compilations += 1
        return make_boxed_func(run)

    compiled = real(function, backend=device.backend(on_the_device), fullgraph=True)

    def call(*inputs):
        with _disable_current_modes(), _pop_mode_temporarily():
            return compiled(*inputs)

    return call


def flash_forward(query, key, value, query_starts, key_starts, most_queries, most_keys, *_, **own):
    """The kernel under torch's own `varlen_attn`, which has none for a CPU."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts.diff().max() <= most_queries and key_starts.diff().max() <= most_keys
    if key.shape[2] != value.shape[2]:
        raise RuntimeError("FlashAttention needs keys and values of one width")
    weights, lse, _, value = _flash_weights(query, key, value, query_starts, key_starts, **own)
    output = torch.einsum("hqk,khw->qhw", weights, value).to(query.dtype)
    return output.contiguous(), lse, *(torch.empty(0) for _ in range(3))


def flash_backward(upstream, query, key, value, output, lse, query_starts, key_starts, *_, **own):
    weights, _, keys, values = _flash_weights(query, key, value, query_starts, key_starts, **own)
    by_weight = torch.einsum("qhw,khw->hqk", upstream.float(), values)
    by_score = weights * (by_weight - (by_weight * weights).sum(2, keepdim=True)) * own["scale"]
    by_key, by_value = (
        torch.einsum("hqk,qhw->khw", left, right.float()).unflatten(1, (key.shape[1], -1)).sum(2)
        for left, right in ((by_score, query), (weights, upstream))
    )
    gradients = torch.einsum("hqk,khw->qhw", by_score, keys), by_key, by_value
    return tuple(gradient.to(query.dtype).contiguous() for gradient in gradients)


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_flash_attention_forward", lambda *a, **k: flash_forward(*a, **k), "CPU")
_kernels.impl("_flash_attention_backward", lambda *a, **k: flash_backward(*a, **k), "CPU")


def _flash_weights(query, key, value, query_starts, key_starts, *, scale, **options):
    """What torch documents of its kernel, by one large mask."""

    def sequence_indices(starts, count):
        """Each token's sequence, and its distance from that sequence's start and end."""
        tokens = torch.arange(count, device=starts.device)
        owners = (tokens[:, None] >= starts[1:]).sum(1)
        return owners, tokens - starts[owners], starts[owners + 1] - tokens

    (asking, _, query_left), (owners, _, key_left) = (
        sequence_indices(query_starts, len(query)),
        sequence_indices(key_starts, len(key)),
    )
    visible, behind = asking[:, None] == owners, key_left - query_left[:, None]
    before, after = options["window_size_left"], options["window_size_right"]
    visible &= ((behind <= before) | (before < 0)) & ((behind >= -after) | (after < 0))
    group = query.shape[1] // key.shape[1]
    key, value = (one.float().repeat_interleave(group, 1) for one in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query.float(), key) * scale
    scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(2), scores.logsumexp(2), key, value


def _called_by_deepspeed():
    frame = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("deepspeed", "ray_rlhf") or frame.f_code.co_name == "backward_pass":
            return package == "deepspeed"
        frame = frame.f_back
    return False
