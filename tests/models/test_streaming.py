"""Loading, sharding and saving a model a tensor at a time."""

import random
import weakref
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import ray_rlhf
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core import tensor_files
from ray_rlhf.models.loading import pretrained as loading
from ray_rlhf.models.loading import sharding
from ray_rlhf.models.loading.base import load_base, merged_base, open_base, run_base
from ray_rlhf.models.loading.lazy import LazyTensor, read
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.training import rank as learner_rank
from tests import kit, tiny

SAMPLES = kit.tokens([kit.sample([5, 6, 7], [8, 9, 10])])


@pytest.fixture
def reads(monkeypatch):
    """The names of the matrices that are read, and the most that were ever in memory at once."""
    seen, alive, usual = SimpleNamespace(names=[], most=0), weakref.WeakSet(), loading._read_stored

    def counting(path, name, pieces):
        seen.names.append(name)
        alive.add((tensor := usual(path, name, pieces)).untyped_storage())
        seen.most = max(seen.most, len(alive))
        return tensor

    monkeypatch.setattr(loading, "_read_stored", counting)
    return seen


@pytest.mark.parametrize("architecture", ["gpt2", "t5", "mixtral"])
def test_a_lazy_model_is_transformers_own_and_is_saved_as_it_was(tmp_path, reads, architecture):
    name = tiny.language_model(tmp_path / "base", architecture)
    model = open_base(kit.settings(name).model).model
    assert not reads.names and isinstance(model.get_input_embeddings().weight, LazyTensor)
    found = {key: read(tensor) for key, tensor in model.state_dict().items()}
    torch.testing.assert_close(found, tiny.plain(name).state_dict(), atol=0, rtol=0)

    loading.save_model(model, tmp_path)
    saved, stored = (f"{folder}/model.safetensors" for folder in (tmp_path, name))
    torch.testing.assert_close(*map(safetensors.torch.load_file, (saved, stored)), atol=0, rtol=0)


def test_added_tokens_stay_tied_in_a_whole_model(gpt2, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(tiny.CHAT_ML)
    own = "lora=null", "algorithm={name: sft}", f"model.chat_template={template}"
    policy = kit.policy(kit.settings(gpt2, *own))
    policy.added_rows.inputs.data.normal_()
    save_result(policy, tmp_path)
    samples = [kit.sample([5, 6], [policy.base.added.start, 7])]
    expected = kit.plain_logprobs(tiny.plain(tmp_path), samples)
    kit.assert_close(policy(kit.tokens(samples)).logprobs, expected)


def test_a_large_model_is_saved_in_several_files(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_LARGEST_FILE", "50KB")
    loading.save_model(open_base(kit.settings(gpt2).model).model, tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    torch.testing.assert_close(tiny.plain(tmp_path).state_dict(), tiny.plain(gpt2).state_dict())


def test_quantising_and_merging_hold_a_few_matrices_at_a_time(tmp_path, reads):
    name = tiny.language_model(tmp_path / "base", "gpt2")
    tiny.peft_adapter(tmp_path / "start", name)
    settings = kit.settings(name, "model.quantization=nf4", f"model.adapter={tmp_path}/start").model
    load_base(settings)
    loading.save_model(merged_base(settings, dtype=torch.bfloat16).model, tmp_path)
    assert len(reads.names) == 2 * len(set(reads.names)) > 20 and reads.most <= 3


@pytest.mark.parametrize("kind", ["none", "nf4"])
def test_a_rank_reads_only_its_own_matrices(tmp_path, reads, monkeypatch, kind):
    """That the ranks then train as one process does is tested in test_ranks.py."""
    name, by_rank = tiny.language_model(tmp_path, "llama"), []
    config = kit.settings(name, "learner.zero_stage=3", f"model.quantization={kind}")
    for rank in range(3):
        group = dict(is_initialized=lambda: True, get_rank=rank.__int__, get_world_size=lambda: 3)
        monkeypatch.setattr(sharding, "dist", SimpleNamespace(**group))
        held = run_base(model_spec(config), True).shards.held_bytes
        by_rank.append({one for one in reads.names if ".layers." in one})
        reads.names.clear()
    assert sum(map(len, by_rank)) == len(set.union(*by_rank)) == 3 * 7
    assert max(held) < 1.3 * min(held)


def test_a_block_is_fetched_one_ahead_and_a_skipped_trunk_not_at_all(tmp_path):
    name = tiny.language_model(tmp_path, "gemma3_text")
    own = "learner={zero_stage: 3, offload: all}", "model.num_layers_unfrozen=3"
    policy, held = kit.policy(kit.settings(name, *own)), []

    def note(*_):
        blocks = policy.base.shards.matrices
        held.append([n for n, one in enumerate(blocks) if one[0].buffer.untyped_storage().nbytes()])

    def watch(_, args, output):
        note()
        if output.requires_grad:
            output.register_hook(note)

    for block in policy.base.shards.blocks:
        block.mlp.register_forward_hook(watch)
    with policy.after_reference(SAMPLES):
        held.clear()
        policy(SAMPLES).logprobs.sum().backward()
    assert held == [[1, 2], [2, 3], [3], [2, 3], [1, 2], [1]]


def test_checkpoints_and_results_travel_in_pieces(project, monkeypatch):
    whole = ray_rlhf.train("offline.yaml", ["output_dir=whole"])
    for module in (tensor_files, learner_rank):
        monkeypatch.setattr(module, "PIECE_BYTES", 500)
    ray_rlhf.train("offline.yaml", ["train.steps=1"])
    kit.assert_same_run(run := ray_rlhf.train("offline.yaml"), whole)
    assert not (run / ".incoming").exists()


@pytest.mark.parametrize("seed", range(10))
def test_the_pieces_make_a_safetensors_file(seed):
    draw, dtypes = random.Random(seed), [torch.float32, torch.bfloat16, torch.int64, torch.bool]
    tensors = {
        f"naïve/{number}": (9 * torch.rand([draw.randrange(4) for _ in range(draw.randrange(4))]))
        .to(draw.choice(dtypes))
        .transpose(0, -1)
        for number in range(draw.randrange(8))
    }
    found = safetensors.torch.load(b"".join(tensor_files.safetensors_pieces(tensors)))
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)
