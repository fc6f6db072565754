"""The settings of each of TRL's trainers, which axolotl runs too.

TRL's defaults are written out wherever ours differ. TRL counts optimiser updates, where an online
step of ours is a whole generation batch.
"""

import math
from importlib.util import find_spec
from typing import Any

from ray_rlhf.config.loading import load_config
from ray_rlhf.config.syntax import Raw
from ray_rlhf.config.vllm import check_vllm_settings
from ray_rlhf.convert import arguments
from ray_rlhf.convert.draft import Draft
from ray_rlhf.core.errors import InputError

ALGORITHMS = {name: name for name in ("sft", "dpo", "kto", "grpo", "rloo")}
ALGORITHMS |= {"orpo": "dpo", "cpo": "dpo", "reward": "reward_model"}
ONLINE = ("grpo", "rloo")
WITH_DROPOUT = ("sft", *ONLINE)
# Each `loss_type` that we have, with the algorithm's settings for it.
LOSSES: dict[str, dict[str, dict[str, str]]] = {
    "sft": {"nll": {}, "chunked_nll": {}},
    "dpo": {"sigmoid": {}, "ipo": {"loss": "ipo"}},
    "cpo": {"simpo": {"loss": "simpo"}},
    "kto": {"kto": {}},
    "grpo": {
        "dapo": {},
        "bnpo": {},
        "grpo": {"aggregation": "sequence"},
        "dr_grpo": {"aggregation": "constant"},
        "cispo": {"loss": "cispo"},
        "sapo": {"loss": "sapo", "aggregation": "sequence"},
    },
}
_SAMPLING = {
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "epsilon": "algorithm.clip",
    "epsilon_high": "algorithm.clip_high",
    "mask_truncated_completions": "algorithm.mask_truncated",
}
# `trl grpo` and `trl rloo` know these rewards by name.
_IMPORTED_REWARDS = ("reasoning_accuracy_reward", "think_format_reward")
_OVERLONG_REWARD, _OVERLONG_LIMIT, _OVERLONG_TOKENS = "get_soft_overlong_punishment", 1280, 256


def fill(draft: Draft, trainer: str) -> None:
    """The algorithm, the batches and the optimiser. The model and the data are filled in before."""
    batch, update = arguments.batch_sizes(draft)
    if trainer in ONLINE:
        updates = _online(draft, trainer, batch, update)
        _rewards(draft)
    else:
        updates = 1
        draft.put("train.batch_size", update)
        _offline(draft, trainer)
    arguments.training(draft, updates)
    _loss(draft, trainer)
    draft.lack("sync_ref_model")
    if trainer in ONLINE:
        _vllm(draft)


def _offline(draft: Draft, trainer: str) -> None:
    if trainer == "sft":
        arguments.packing(draft)
        return
    if trainer == "reward":
        draft.put("algorithm.center_coef", draft.take("center_rewards_coefficient", 0.0))
        return
    draft.carry({"beta": "algorithm.beta"})
    draft.take("precompute_ref_log_probs")  # they are always cached
    draft.lack(
        "label_smoothing use_weighting rpo_alpha reference_free",
        ld_alpha=1,
        loss_weights=[1],
        f_divergence_type="reverse_kl",
    )
    if trainer == "kto":
        draft.carry({key: f"algorithm.{key}" for key in ("desirable_weight", "undesirable_weight")})
    elif trainer == "orpo":
        draft.put("algorithm.loss", "orpo")
    elif trainer == "cpo":
        draft.assume(loss_type="sigmoid")
        draft.carry({"simpo_gamma": "algorithm.simpo_gamma"})
        draft.lack("alpha")
        if float(draft.take("cpo_alpha", 1)):
            draft.to_fix("this is plain SimPO. Without `cpo_alpha: 0`, theirs adds an SFT loss.")


def _online(draft: Draft, trainer: str, micro_batch: int, update: int) -> int:
    """Returns the number of optimiser updates in one of our steps."""
    generated = micro_batch * int(draft.take("steps_per_generation", update // micro_batch))
    batch = max(int(draft.take("generation_batch_size", generated)), update)
    epochs = int(draft.take("num_iterations", 1))
    group, beta = (8, 0.0) if trainer == "grpo" else (2, 0.05)
    draft.put("train.batch_size", batch)
    draft.put("algorithm.minibatch_size", update)
    draft.put("algorithm.epochs", epochs)
    draft.put("algorithm.kl_coef", draft.take("beta", beta))
    draft.put("rollout.samples_per_prompt", draft.take("num_generations", group))
    is_given = draft.name("max_completion_length") in draft.theirs  # null is no limit
    draft.put("rollout.max_new_tokens", draft.take("max_completion_length") if is_given else 512)
    draft.carry(_SAMPLING)
    draft.put("rollout.top_k", max(int(draft.take("top_k", 0)), 0) or None)
    for key, value in draft.group("chat_template_kwargs").items():
        draft.put(f"data.chat_template_kwargs.{key}", value)
    if trainer == "grpo" and draft.take_if("scale_rewards", "none", False):
        draft.put("algorithm.scale_advantages", False)
    draft.take_if("scale_rewards", "group", True)
    draft.lack(
        "scale_rewards min_p generation_kwargs delta use_adaptive_entropy normalize_advantages "
        "off_policy_mask_threshold reward_clip_range vllm_structured_outputs_regex "
        "vllm_guided_decoding_regex",
        repetition_penalty=1,
        top_entropy_quantile=1,
        multi_objective_aggregation="sum_then_normalize",
    )
    return epochs * math.ceil(batch / update)


def _rewards(draft: Draft) -> None:
    model, names = draft.take("reward_model_name_or_path"), draft.names("reward_funcs")
    rewards = [{"type": "model", "name": model}] if model else []
    rewards += [_reward(draft, name) for name in names]
    if weights := draft.take("reward_weights"):
        if len(weights) != len(rewards):
            raise draft.refuse("reward_weights", f"the file has {len(rewards)} rewards")
        rewards = [r | {"weight": weight} for r, weight in zip(rewards, weights, strict=True)]
    for reward in [reward for reward in rewards if reward["type"] == "overlong"]:
        rewards.remove(reward)
        _overlong_penalty(draft, reward.get("weight", 1))
    draft.put("rewards", rewards or None)
    if not rewards:
        draft.to_fix("add rewards.")


def _reward(draft: Draft, name: str) -> Raw:
    module, _, function = name.rpartition(".")
    if "/" in name:
        return {"type": "model", "name": name}
    if name == _OVERLONG_REWARD:
        return {"type": "overlong"}
    if name == "accuracy_reward":
        draft.notes.append("The reward accuracy_reward became our `math`, on the same column.")
        return {"type": "math", "column": "solution", "strict": True}
    if name in _IMPORTED_REWARDS:
        module = "trl.rewards"
    if not module:
        draft.to_fix(f"the reward {name} is one of your script's own; give the path of its code.")
        return {"type": "function", "path": f"your_script.py:{name}"}
    if module.partition(".")[0] == "trl" and not find_spec("trl"):
        draft.to_fix(f"the reward {function} is imported from TRL; `pip install trl`.")
    return {"type": "function", "path": f"{module}:{function}"}


def _overlong_penalty(draft: Draft, weight: Any) -> None:
    """TRL's scripts fix its lengths, and ours ends at `rollout.max_new_tokens`."""
    longest = draft.ours["rollout"].get("max_new_tokens", math.inf)
    if longest == _OVERLONG_LIMIT and weight == 1:
        draft.put("algorithm.overlong_tokens", _OVERLONG_TOKENS)
    elif longest <= _OVERLONG_LIMIT - _OVERLONG_TOKENS:
        draft.notes.append(f"{_OVERLONG_REWARD} is left out: it is 0 for responses this short.")
    else:
        draft.to_fix(
            f"{_OVERLONG_REWARD} is left out. It falls over the {_OVERLONG_TOKENS} tokens before "
            f"{_OVERLONG_LIMIT}, and algorithm.overlong_tokens over those before "
            "rollout.max_new_tokens, with a weight of 1."
        )


def loss_type(draft: Draft) -> str | None:
    """DPO's is a list, of the losses to add up."""
    given = draft.peek("loss_type")
    return " + ".join(given) if isinstance(given, list) else given


def _loss(draft: Draft, trainer: str) -> None:
    losses, algorithm = LOSSES.get(trainer, {}), draft.ours["algorithm"]
    if name := loss_type(draft):
        if name not in losses:
            known = f"has {', '.join(losses)}" if losses else "takes none"
            raise draft.refuse("loss_type", f"of its losses, our {trainer} {known}")
        draft.take("loss_type")
        algorithm |= losses[name]
    if trainer != "grpo":
        return
    if algorithm.get("loss") == "cispo":  # TRL's cap is `epsilon_high`, or else `epsilon`
        algorithm["cispo_cap"] = algorithm.pop("clip_high", None) or algorithm.get("clip", 0.2)
    if algorithm.get("loss") == "sapo":
        draft.put("algorithm.sapo_tau_positive", draft.take("sapo_temperature_pos"))
        draft.put("algorithm.sapo_tau_negative", draft.take("sapo_temperature_neg"))
    if "loss" not in algorithm and draft.take_if("importance_sampling_level", "sequence"):
        algorithm["loss"] = "gspo"
    draft.lack(importance_sampling_level="token")
    draft.put("algorithm.entropy_coef", draft.take("entropy_coef"))


def _vllm(draft: Draft) -> None:
    """Settings that vLLM cannot honour keep the native sampler."""
    if not draft.flag("use_vllm"):
        return
    try:
        check_vllm_settings(load_config(draft.ours, ["rollout.engine=vllm"]))
    except InputError as error:
        draft.leave("use_vllm", str(error))
        return
    draft.put("rollout.engine", "vllm")
    draft.take("vllm_mode")  # it shares the learner's GPUs if there are no others
    draft.carry({"vllm_tensor_parallel_size": "rollout.vllm.tensor_parallel"})
    if not draft.flag("vllm_importance_sampling_correction", True):
        draft.put("algorithm.importance", "none")
