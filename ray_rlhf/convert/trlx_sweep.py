"""trlx's sweeps: `tune_config`, and for each dotted setting a `strategy` and its `values`."""

from ray_rlhf.convert import trlx
from ray_rlhf.convert.draft import Draft
from ray_rlhf.sweeps.settings import load_sweep

_SEARCHES = {"random": "random", "bayesopt": "optuna", "bohb": "optuna"}
_SCHEDULERS = {"fifo": "none", "hyperband": "asha", "hyperbandforbohb": "asha"}
_METRICS = {"reward/mean": "eval/reward"}  # trlx measures that on its held-out prompts
_GRIDS = ("grid", "grid_search")
_RANGES = {kind: kind for kind in ("choice", "uniform", "loguniform", "randint")}
_RANGES |= dict.fromkeys(_GRIDS, "choice")


def recognises(draft: Draft) -> bool:
    return any(key.startswith("tune_config.") for key in draft.theirs)


def fill(draft: Draft) -> None:
    draft.notes.append("Set `base` to the converted config that these settings belong to.")
    draft.put("base", "config.yaml")
    metric = draft.take("tune_config.metric")
    draft.put("metric", _METRICS.get(metric, metric))
    if metric not in (None, *_METRICS):
        draft.notes.append("`metric` is as trlx names it; the sweep lists ours if it is wrong.")
    draft.carry({"tune_config.mode": "mode", "tune_config.num_samples": "trials"})
    for theirs, ours, known in (
        ("search_alg", "search", _SEARCHES),
        ("scheduler", "scheduler", _SCHEDULERS),
    ):
        if draft.take_if(f"tune_config.{theirs}", *known):
            draft.put(ours, known[draft.peek(f"tune_config.{theirs}")])

    searched = [key.removesuffix(".strategy") for key in draft.theirs if key.endswith(".strategy")]
    offline = trlx.METHODS["ilql"].keys() - trlx.METHODS["ppo"].keys()
    names = trlx.SHARED | trlx.LORA | trlx.METHODS["ilql" if offline & {*searched} else "ppo"]
    space, kinds = draft.ours.setdefault("space", {}), set()
    for key in searched:
        if key in names and draft.take_if(f"{key}.strategy", *_RANGES):
            kinds.add(kind := draft.peek(f"{key}.strategy"))
            space[names[key]] = {_RANGES[kind]: draft.take(f"{key}.values")}
    if kinds and kinds <= {*_GRIDS}:
        draft.put("search", "grid")
        draft.ours.pop("trials", None)
        draft.leave("tune_config.num_samples", "a grid runs each point once")
    elif kinds & {*_GRIDS}:
        draft.notes.append("A grid beside other ranges becomes a choice, so raise `trials`.")
    if "algorithm.minibatch_size" in space:
        draft.notes.append("For ILQL or SFT, search train.batch_size for minibatch_size.")
    draft.check(load_sweep, base={})
