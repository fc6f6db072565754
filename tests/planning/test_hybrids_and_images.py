"""What `plan` and `auto` count for recurrent layers and vision towers."""

from dataclasses import replace

import pytest
import torch

import ray_rlhf
from ray_rlhf.config.base import with_values
from ray_rlhf.models.activations.counting import count_hybrid_cache
from ray_rlhf.models.loading.base import base_skeleton
from ray_rlhf.models.recurrent.mixers import state_bytes
from ray_rlhf.planning.memory import Estimator
from ray_rlhf.rollout.kv_cache import token_bytes
from tests import kit, meta, tiny_vision
from tests.shrinking import shrunk_model

ROWS = "data={train: long.jsonl}"


@pytest.mark.parametrize(
    "architecture", ["qwen3_5", "qwen3_next", "nemotron_h", "falcon_h1", "lfm2"]
)
def test_the_states_and_pages_are_counted_as_the_sampler_holds_them(tmp_path, architecture):
    config = kit.settings(shrunk_model(tmp_path, architecture), "model.dtype=float32")
    backbone = kit.policy(config, learning=False).backbone
    counted = count_hybrid_cache(base_skeleton(config.model).model, torch.float32)
    assert sum(counted.states) == state_bytes(backbone.mixers) > 0
    assert counted.token_bytes == token_bytes(backbone.layers, torch.empty(0))


def test_auto_decodes_as_many_rows_as_have_room_for_their_states(project):
    meta.write_model("Qwen3.5-4B", num_hidden_layers=8)
    meta.write_prompts("long.jsonl", 32, 100)

    def rows(gib, samples):
        given = ["model={name: Qwen3.5-4B}", ROWS, f"train.batch_size={samples}"]
        plan = meta.planned("tiny.yaml", [*given, "rollout.workers=1"], 2, gib)
        assert (
            plan.fusable_width == plan.trained_width // 4
        )  # the learner compiles no recurrent block
        return plan.config.rollout.chunk_size

    # A row's states take 12 MiB.
    assert (rows(80, 256), rows(9, 256), rows(80, 32)) == (256, 64, 32)


def test_a_hybrids_estimate_covers_its_scans_of_short_responses(project):
    meta.write_model("Qwen3.5-4B", num_hidden_layers=4)
    meta.write_prompts("long.jsonl", 32, 320)
    given = ["model={name: Qwen3.5-4B}", ROWS, "train.batch_size=256", "learner.activations=keep"]
    given += ["rollout={workers: 1, max_new_tokens: 512}", "learner.micro_batch_tokens=8192"]
    plan = meta.planned("tiny.yaml", given, 2, 80)
    counted = meta.counted_learner(plan, [16])
    assert counted < Estimator(plan)(plan.config)["learner"] < 1.35 * counted


def test_the_tower_counts_only_where_images_are_encoded(project):
    name = tiny_vision.vision_model(project / "sees", "llava")
    text = meta.planned("tiny.yaml", [f"model.name={name}", "rollout.workers=1"], 2, 80)
    held_out = text.data.held_out
    prompts = [replace(prompt, images=(tiny_vision.image(0),)) for prompt in held_out.prompts]
    images = replace(text, data=replace(text.data, held_out=replace(held_out, prompts=prompts)))
    own = base_skeleton(text.config.model).model.model
    parts = *own.vision_tower.parameters(), *own.multi_modal_projector.parameters()
    tower = 4 * sum(map(torch.numel, parts))
    estimates = Estimator(text), Estimator(images)
    assert estimates[0].prefix > estimates[1].prefix == 0  # different images share no tokens
    estimates[0].prefix = 0

    def more(**changes):
        config = with_values(text.config, {f"rollout.{key}": x for key, x in changes.items()})
        before, after = (estimate(config) for estimate in estimates)
        return [(after[role] - before[role]) * 2**30 / tower for role in ("learner", "rollout")]

    assert more() == pytest.approx([0, 1], abs=0.01)
    assert more(workers=0)[0] == more(engine="vllm")[0] == pytest.approx(1, abs=0.01)


def test_the_recipe_trains_a_tiny_qwen3_5(project):
    given = [f"model.name={shrunk_model(project / 'qwen', 'qwen3_5')}", "cluster.inline=true"]
    given += ["rollout.max_new_tokens=4", "train.batch_size=8", "train.steps=1"]
    rows = [{"question": question, "answer": "so\n#### 4"} for question in ("two and two", "when")]
    run = ray_rlhf.train("grpo_qwen3_5", given, data=rows[:1], eval_data=rows[1:])
    last = kit.json_lines(run / "metrics.jsonl")[-1]
    assert last["rollout/fast_path"] == 1 and "eval/accuracy" in last
