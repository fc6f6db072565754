from unittest.mock import patch

import transformers as hf

import ray_rlhf
from ray_rlhf.models.policy import Policy
from tests import kit

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_by_default_smollm2_is_given_every_token_of_long_reasoning_rows(pretrained, tmp_path):
    folder, rows = pretrained(SMOLLM), []
    for number in 3, 4:
        steps = " ".join(f"Adding {number} gives {number * step}." for step in range(1, 345))
        response = f"<think>{steps}</think>The answer is {number * 344}."
        rows.append({"messages": kit.chat(f"What is {number} times 344?", response)})
    settings = {
        "model": {"name": folder, "num_layers_unfrozen": 1},  # which only makes it quicker
        "algorithm": {"name": "sft"},
        "cluster": {"inline": True},
        "output_dir": str(tmp_path / "run"),
    }
    with patch.object(Policy, "forward", autospec=True, side_effect=Policy.forward) as forward:
        ray_rlhf.train(settings, data=rows)

    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    given = {
        tuple(tokens.ids): tokens for call in forward.call_args_list for tokens in call.args[1]
    }
    for row in rows:
        ids = tokenizer.apply_chat_template(row["messages"]).input_ids
        assert len(ids) >= 3000
        response = row["messages"][-1]["content"]
        assert tokenizer.decode(given[tuple(ids)].scored) == f"{response}<|im_end|>"
