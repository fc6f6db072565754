"""`eval`: scoring a finished run on held-out data, in this process."""

from contextlib import closing

from ray_rlhf.commands.local_run import on_this_machine
from ray_rlhf.config.algorithms import ILQLSettings, SFTSettings
from ray_rlhf.config.base import not_auto, with_values
from ray_rlhf.data.items import Item
from ray_rlhf.data.split import eval_items, split_rows
from ray_rlhf.errors import InputError
from ray_rlhf.records import Metrics, Weights
from ray_rlhf.rewards.gold import with_gold_checked
from ray_rlhf.runs.finished import HELD_OUT, Run, open_run


def evaluate_run(run: Run) -> tuple[Metrics, list[str]]:
    """The metrics, and lines that say which rows they come from."""
    config = run.config
    if config.classifies:
        config.rewards = []
    items = _held_out_again(run) if config.data.eval_fraction else eval_items(config)
    if not items:
        raise InputError(f"the run in {run.uri} held no data out; add data.eval=FILE")
    with on_this_machine(run) as run:
        return _measure(run, list(with_gold_checked(config, items)))


def _held_out_again(run: Run) -> list[Item]:
    seed, noted = open_run(str(run.path)).config.eval_seed, run.path / HELD_OUT
    as_trained = run.config.eval.model_copy(update={"seed": seed})
    split = split_rows(run.config.model_copy(update={"eval": as_trained}))
    if not noted.is_file() or noted.read_text(encoding="utf-8") != split.held_out_hash:
        raise InputError(
            "data.train and data.eval_fraction no longer give the rows that the run held out, so "
            "some may have been trained on; add data.eval=FILE"
        )
    return split.eval


def _measure(run: Run, items: list[Item]) -> tuple[Metrics, list[str]]:
    from ray_rlhf import algorithms
    from ray_rlhf.cluster.inline import InlineWorkers
    from ray_rlhf.data.row_counts import RowCounts
    from ray_rlhf.data.tokenized import tokenize_held_out
    from ray_rlhf.models.base import base_skeleton
    from ray_rlhf.models.classifier import RewardModel
    from ray_rlhf.models.teacher import with_teacher_placed
    from ray_rlhf.rewards.scorer import check_rewards
    from ray_rlhf.runs.restoring import restore_policy, trained_config
    from ray_rlhf.training.evaluation import evaluate
    from ray_rlhf.training.model_runner import ModelRunner
    from ray_rlhf.training.plan import encoder_of
    from ray_rlhf.training.rollouts import Rollouts

    config, counts = trained_config(run), RowCounts()
    columns: dict[str, None] = {}
    base = base_skeleton(config.model, config.classifies)
    encoder = encoder_of(base, config)
    held_out = tokenize_held_out(config, encoder, items, counts, columns)
    check_rewards(config, columns)

    if config.distills:
        config = with_teacher_placed(with_values(config, {"algorithm.teacher_in": "scorer"}), base)
    compares = not isinstance(config.algorithm, SFTSettings | ILQLSettings)
    policy = None if config.classifies else restore_policy(run, with_reference=compares)
    model = policy or RewardModel(config, learning=False)
    offline = None if config.online else algorithms.build_offline(model, model)
    weights = Weights(not_auto(config.train.steps), policy.export_weights() if policy else b"")
    with closing(InlineWorkers(config, policy)) as workers:
        runner, rollouts = ModelRunner(model, model), Rollouts(config, workers)
        metrics = evaluate(runner, offline, rollouts, held_out, lambda: weights).metrics
    return metrics, [f"{len(held_out):,} rows", *counts.lines()]
