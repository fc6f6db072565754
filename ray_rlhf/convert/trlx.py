"""trlx's configs. It counts updates where we count steps, and its batch is a minibatch."""

import math
import re

from ray_rlhf.convert.draft import Draft

_PEFT, _DELTA, _SAMPLING = "model.peft_config", "model.delta_kwargs", "method.gen_kwargs"
SHARED = {
    "model.model_path": "model.name",
    "model.num_layers_unfrozen": "model.num_layers_unfrozen",
    "optimizer.kwargs.lr": "train.learning_rate",
    "optimizer.kwargs.weight_decay": "train.weight_decay",
    "tokenizer.truncation_side": "data.truncate",
    "train.seed": "seed",
    "train.checkpoint_dir": "output_dir",
    f"{_SAMPLING}.max_new_tokens": "rollout.max_new_tokens",
    f"{_SAMPLING}.temperature": "rollout.temperature",
    f"{_SAMPLING}.top_k": "rollout.top_k",
    f"{_SAMPLING}.top_p": "rollout.top_p",
}
LORA = {
    f"{_PEFT}.r": "lora.rank",
    f"{_PEFT}.lora_alpha": "lora.alpha",
    f"{_PEFT}.target_modules": "lora.targets",
    f"{_DELTA}.lora_r": "lora.rank",
    f"{_DELTA}.lora_alpha": "lora.alpha",
    f"{_DELTA}.modified_modules": "lora.targets",
}
METHODS = {
    "ppo": {
        "train.batch_size": "algorithm.minibatch_size",
        "method.num_rollouts": "train.batch_size",
        "method.chunk_size": "rollout.chunk_size",
        "method.ppo_epochs": "algorithm.epochs",
        "method.init_kl_coef": "algorithm.kl_coef",
        "method.target": "algorithm.kl_target",
        "method.horizon": "algorithm.kl_horizon",
        "method.gamma": "algorithm.gamma",
        "method.lam": "algorithm.lam",
        "method.cliprange": "algorithm.clip",
        "method.cliprange_value": "algorithm.value_clip",
        "method.vf_coef": "algorithm.value_coef",
        "method.cliprange_reward": "algorithm.score_clip",
    },
    "ilql": {
        "train.batch_size": "train.batch_size",
        "method.tau": "algorithm.tau",
        "method.gamma": "algorithm.gamma",
        "method.cql_scale": "algorithm.cql_coef",
        "method.awac_scale": "algorithm.lm_coef",
        "method.beta": "algorithm.loss_beta",
        "method.alpha": "algorithm.polyak",
        "method.steps_for_target_q_sync": "algorithm.polyak_every",
        f"{_SAMPLING}.beta": "algorithm.decode_beta",
    },
    "sft": {"train.batch_size": "train.batch_size"},
}
_INTERVALS = {
    "train.eval_interval": "eval.every",
    "train.checkpoint_interval": "train.checkpoint_every",
}


def recognises(draft: Draft) -> bool:
    method = str(draft.peek("method.name")).lower().removesuffix("config")
    return method in METHODS and bool(draft.peek("model.model_path"))


def fill(draft: Draft) -> None:
    method = draft.take("method.name").lower().removesuffix("config")
    draft.ours |= {"model": {}, "lora": None, "algorithm": {"name": method}}
    draft.carry(SHARED | METHODS[method])
    missing = "data.train and rewards" if method == "ppo" else "data.train"
    draft.notes.append(f"trlx takes these in Python, so add {missing}.")
    draft.take("model.model_arch_type")  # told from the model
    draft.take_if("tokenizer.tokenizer_path", draft.peek("model.model_path"))
    _lora(draft, online=method == "ppo")
    _optimiser(draft, _lengths(draft, method))
    _method(draft)
    if draft.peek("train.tracker") in ("wandb", "tensorboard"):
        names = {"tracker": "to", "project_name": "project", "run_name": "name"}
        draft.carry({f"train.{theirs}": f"tracking.{ours}" for theirs, ours in names.items()})
    draft.take_if("train.tracker", None)
    draft.check()


def _lora(draft: Draft, online: bool) -> None:
    kinds = {_PEFT: f"{_PEFT}.peft_type", _DELTA: f"{_DELTA}.delta_type"}
    for section, kind in kinds.items():
        draft.take_if(section, None)
        if not any(key.startswith(f"{section}.") for key in draft.theirs):
            continue
        if str(draft.peek(kind, "lora")).lower() != "lora":
            draft.notes.append("LoRA is the only kind of adapter, so it replaces this one.")
            draft.ours["lora"] = {}
            continue
        # Their defaults, which are not ours.
        draft.ours["lora"] = {
            "rank": 8,
            "alpha": 8 if section == _PEFT else 16,
            "targets": "attention",
        }
        draft.take(kind)
        draft.take(f"{section}.task_type")
        draft.take_if(f"{section}.bias", "none")
        draft.carry({key: ours for key, ours in LORA.items() if key.startswith(section)})
        draft.put("lora.scaling", "rsqrt" if draft.take(f"{section}.use_rslora") else None)
        if section == _PEFT and draft.peek("model.num_layers_unfrozen", -1) != -1:
            draft.notes.append("With peft_config trlx adapts every block: num_layers_unfrozen: -1.")
        targets = draft.ours["lora"]["targets"]
        if isinstance(targets, str) and targets not in ("all", "attention", "mlp"):
            draft.put("lora.targets", "all" if targets == "all-linear" else [targets])
            if not re.fullmatch(r"[\w.-]+", targets):
                draft.to_fix("lora.targets takes names, and not a pattern")
        if not online:
            draft.carry({f"{section}.lora_dropout": "lora.dropout"})
        elif not draft.take_if(f"{section}.lora_dropout", 0, None):
            draft.leave(f"{section}.lora_dropout", "the learner would disagree with the sampler")


def _lengths(draft: Draft, method: str) -> float:
    """Return how many updates the run makes."""
    updates = 1
    if method == "ppo":
        rollouts, batch = draft.peek("method.num_rollouts", 64), draft.peek("train.batch_size", 16)
        updates = draft.peek("method.ppo_epochs", 4) * math.ceil(rollouts / batch)
        draft.put("algorithm.minibatch_size", min(batch, rollouts))
    limits = [math.ceil(total / updates)] if (total := draft.take("train.total_steps")) else []
    if method == "ppo" and (epochs := draft.take("train.epochs")):  # each is one of our steps
        limits.append(epochs)
    if limits:
        draft.put("train.steps", min(limits))
        if method != "ppo":
            draft.leave("train.epochs", "trlx stops at whichever comes first; give one of the two")
    else:
        draft.carry({"train.epochs": "train.epochs"})
    for theirs, ours in _INTERVALS.items():
        if interval := draft.take(theirs):
            draft.put(ours, math.ceil(interval / updates))
    if length := draft.take("train.seq_length"):
        room = length - draft.peek(f"{_SAMPLING}.max_new_tokens", 0) * (method == "ppo")
        draft.put("data.max_prompt_tokens", room if room > 0 else length)
        draft.put("data.max_response_tokens", None if method == "ppo" else length)
        draft.ours["data"].setdefault("truncate", "right")  # trlx's default
    return min(limits, default=math.inf) * updates


def _optimiser(draft: Draft, total: float) -> None:
    draft.take_if("optimizer.name", "adamw")
    for number, beta in enumerate(draft.take("optimizer.kwargs.betas", []), 1):
        draft.put(f"train.adam_beta{number}", beta)
    draft.put("train.adam_epsilon", draft.take("optimizer.kwargs.eps"))
    if not draft.take_if("scheduler.name", "cosine_annealing"):
        return
    keys = "optimizer.kwargs.lr", "scheduler.kwargs.eta_min", "scheduler.kwargs.T_max"
    rate, end, period = (float(draft.peek(key, 0)) for key in keys)
    if end == rate or period >= 10 * total:  # as trlx spells a constant rate
        draft.take("scheduler.kwargs.eta_min")
        draft.take("scheduler.kwargs.T_max")
    elif period > 2 * total or (rate and end > rate / 2):
        draft.leave("scheduler.kwargs.T_max", "the rate would not have halved, so it is constant")
    else:
        draft.put("train.schedule", "cosine")
        draft.take_if("scheduler.kwargs.eta_min", 0)
        draft.take_if("scheduler.kwargs.T_max", total)


def _method(draft: Draft) -> None:
    if draft.take_if("method.scale_reward", "running"):
        draft.put("algorithm.scale_scores", True)
    draft.take_if("method.scale_reward", None, False, "ignored")
    draft.lack("method.scale_reward", **{"method.two_qs": True, f"{_SAMPLING}.do_sample": True})
    algorithm = draft.ours["algorithm"]
    if isinstance(betas := algorithm.get("decode_beta"), list):
        algorithm["decode_beta"] = betas[-1]
        draft.leave(f"{_SAMPLING}.beta", "only the last is taken; `ray-rlhf eval` tries others")
    if algorithm.get("kl_coef") == 0 and algorithm.pop("kl_target", None):
        draft.leave("method.target", "it only scales init_kl_coef, which is 0")
    if not algorithm.get("score_clip", True):
        del algorithm["score_clip"]
