from unittest.mock import patch

import transformers as hf

import ray_rlhf
from ray_rlhf.models.policy import Policy
from tests import kit

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_by_default_smollm2_is_given_every_token_of_long_reasoning_rows(pretrained, tmp_path):
    folder = pretrained(SMOLLM)
    steps = " ".join(f"Adding 3 gives {3 * step}." for step in range(1, 345))
    response = f"<think>{steps}</think>The answer is 1032."
    messages = kit.chat("What is 3 times 344?", response)
    settings = {
        "model": {"name": folder, "num_layers_unfrozen": 1},  # which only makes it quicker
        "algorithm": {"name": "sft"},
        "cluster": {"inline": True},
        "output_dir": str(tmp_path / "run"),
    }
    with patch.object(Policy, "forward", autospec=True, side_effect=Policy.forward) as forward:
        ray_rlhf.train(settings, data=[{"messages": messages}])

    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ((given,),) = (call.args[1] for call in forward.call_args_list)
    assert given.ids == tokenizer.apply_chat_template(messages).input_ids and len(given.ids) >= 3000
    assert tokenizer.decode(given.scored) == f"{response}<|im_end|>"
