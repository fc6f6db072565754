"""Count the kernels that a GPU would launch, and their bytes, at a large model's shapes.

The real sampler and learner run on the simulated device, with no data. An eager operation is one
kernel. A compiled block is lowered and fused by Inductor's own scheduler for an H100, and each of
the scheduler's nodes is one kernel. Nothing is timed, and no GPU is needed.
"""

import argparse
import sys
from collections import Counter
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from torch._inductor import compile_fx, config, debug, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

from ray_rlhf.commands.doctor.random_policy import settings
from ray_rlhf.config.to_specs import model_spec, sampler_spec
from ray_rlhf.models import compiling
from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout.sampler import NativeSampler

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import cuda, kit, meta

ROWS = 64  # of a decode step
TOKENS, PROMPT, RESPONSE = 8192, 256, 768  # of the learner's pass
MATMULS = {"mm", "bmm", "addmm", "addmm_"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "detach"}
# Constant folding would replace whatever is on the meta device by an empty tensor.
OPTIONS = {"force_disable_caches": True, "joint_graph_constant_folding": False}
H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


def cost(name, moved, output_bytes):
    """Of one operation, which reads and writes `moved` bytes."""
    if name in NO_KERNEL:
        return Counter()
    if name == "addmm" and output_bytes:  # cuBLAS adds in place, so the addend is copied first
        return Counter(matmuls=1, elementwise=1, bytes=2 * output_bytes)
    if name in MATMULS:
        return Counter(matmuls=1)
    if name in ("attention", "paged_attention"):  # a long row is split, and its parts are merged
        return Counter(attention=2)
    if "attention" in name or "varlen" in name:
        return Counter(attention=1)
    return Counter(elementwise=1, bytes=moved)


class Tally:
    def __init__(self):
        self.counts, self.within_block = Counter(), False

    def eager(self, func, args, kwargs, run=cuda._remembered):
        outputs = run(func, args, kwargs)
        if not (self.within_block or func.is_view):
            read, written = (stored_bytes(own) for own in ((args, kwargs), outputs))
            self.counts += cost(func.overloadpacket.__name__, read + written, written)
        return outputs

    def backend(self, runnable):
        def inner(graph, inputs, **options):
            run, counts = runnable(graph, inputs), fused_cost(graph, inputs, options)

            def counted(arguments):
                self.counts += counts
                with patch.object(self, "within_block", True):
                    return run(arguments)

            counted._boxed_call = True
            return counted

        return partial(compile_fx.compile_fx, inner_compile=inner)


def stored_bytes(tensors):
    """An expanded tensor is read once."""
    tensors = [own for own in tree_leaves(tensors) if isinstance(own, torch.Tensor)]
    return sum(min(own.nbytes, own.untyped_storage().nbytes()) for own in tensors)


def fused_cost(graph, inputs, options):
    graph, mode = on_cuda(graph), torch._guards.detect_fake_mode(inputs)
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    kind = {name: options.get(name, False) for name in ("is_inference", "is_backward")}
    with V.set_fake_mode(mode), debug.DebugContext():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_post_grad_passes(graph, is_inference=kind["is_inference"])
        lowered = GraphLowering(graph, inputs, mode.shape_env, **kind)
        with V.set_graph_handler(lowered):
            lowered.run(*inputs)
            lowered.init_wrapper_code()
            lowered._update_scheduler()
            return sum(map(node_cost, lowered.scheduler.nodes), Counter())


def node_cost(node):
    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return Counter()
    name, written = "fused", node.get_write_buffer_sizes()
    if node.is_extern():
        if not (operator := node.node.op_overload) or operator.is_view:  # one output of several
            return Counter()
        name = operator.overloadpacket.__name__
    return cost(name, node.get_read_write_buffers_sizes(), written)


def on_cuda(graph):
    """A copy, in which all that was on the meta device is on CUDA."""

    def moved(value):
        if isinstance(value, FakeTensor) and value.device.type == "meta":
            with torch._subclasses.fake_tensor.in_kernel_invocation_manager(value.fake_mode):
                return FakeTensor(value.fake_mode, value.detach(), cuda.CUDA)
        is_meta = isinstance(value, torch.device) and value.type == "meta"
        return cuda.CUDA if is_meta else value

    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph.graph, {}))
    for node in copy.nodes:
        node.kwargs = tree_map(moved, dict(node.kwargs))
        node.meta = {**node.meta, "val": tree_map(moved, node.meta.get("val"))}
    return torch.fx.GraphModule(graph, copy)


def counted(model, work, compiled):
    """The counts of the second call of what `work` returns."""
    tally, switch = Tally(), str(compiled).lower()
    replaced = {
        (cuda, "_remembered"): tally.eager,
        (compiling, "_CHECKED_CALLS"): (),
        (compiling, "_USUAL_TOKENS"): ROWS if work is decode_step else TOKENS,  # sizes the bytes
        (FakeTensor, "copy_"): lambda *both: torch.ops.aten.copy_(*both),  # needs no CUDA build
        (scheduler, "has_triton"): lambda: True,
        (DeviceProperties, "create"): lambda _: H100,
    }
    with meta._without_weights(1) as device, ExitStack() as stack:
        for (owner, name), value in replaced.items():
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
        stack.enter_context(config.patch(OPTIONS))
        device.backend = tally.backend
        own = f"rollout.compile={switch}", f"learner.compile={switch}", f"rollout.chunk_size={ROWS}"
        step = work(settings(model, *own, "learner.activations=keep"))
        step()
        tally.counts = Counter()
        step()
    if said := compiling.notices.take():
        sys.exit("\n".join(said))
    return tally.counts


def decode_step(config):
    graphs = NativeSampler(sampler_spec(config)).engine.runner.graphs
    return torch.no_grad()(partial(graphs.step, graphs.inputs, graphs.table))


def learner_pass(config):
    policy = Policy(model_spec(config), learning=True)
    prompts = ([5 + number] * PROMPT for number in range(TOKENS // (PROMPT + RESPONSE)))
    rows = [kit.sample(ids, [1] * (RESPONSE + 1)).tokens for ids in prompts]
    return lambda: policy(rows).logprobs.sum().backward()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["0.6B", "4B", "8B"], default="4B", help="of Qwen3")
    size = parser.parse_args().size
    blocks = meta.MODELS[size][1]["num_hidden_layers"]
    print("| work | blocks | kernels a block | matmuls / attention / others | elementwise GB |")
    print("| --- " * 5 + "|")
    with TemporaryDirectory() as folder, chdir(folder):
        meta.write_model(size)
        for work in decode_step, learner_pass:
            for compiled in False, True:
                counts = counted(size, work, compiled)
                each = [counts[kind] / blocks for kind in ("matmuls", "attention", "elementwise")]
                cells = [work.__name__.replace("_", " "), "compiled" if compiled else "eager"]
                cells += [f"{sum(each):.1f}", " / ".join(f"{own:.1f}" for own in each)]
                print(f"| {' | '.join(cells)} | {counts['bytes'] / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
