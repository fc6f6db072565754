"""`eval`: scoring a run, a step or an untrained model on held-out data, in this process."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ray_rlhf.commands.local_run import on_this_machine
from ray_rlhf.commands.model_source import as_at_step_0, names_config, open_source
from ray_rlhf.commands.response_file import ResponseFile
from ray_rlhf.config.algorithms import ILQLSettings, SFTSettings
from ray_rlhf.config.arguments import GivenRewards, with_arguments
from ray_rlhf.config.base import not_auto, with_values
from ray_rlhf.config.loading import ConfigSource, load_config, read_raw, with_algorithm
from ray_rlhf.config.paths import split_step
from ray_rlhf.config.rewards import FunctionReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.records import EvalScores, LoggedSample, Metrics
from ray_rlhf.core.standard_errors import paired_difference
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.items import Item
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import eval_items, split_rows, training_prompts
from ray_rlhf.driver.checks import check_rewards_given
from ray_rlhf.driver.inputs import check_inputs, held_out_fingerprints, up_to_date
from ray_rlhf.driver.stored_steps import Step
from ray_rlhf.rewards.gold import with_gold_checked
from ray_rlhf.store.bases import base_of_run, check_base, check_result_base
from ray_rlhf.store.finished import Run
from ray_rlhf.store.record import Record, recorded_name

_TRAINED_ON = "the run was trained on its prompt"


class Given(NamedTuple):
    """What a Python program passes in place of settings, as it does to `train`."""

    rewards: GivenRewards | None = None
    data: InMemory | None = None
    eval_data: InMemory | None = None
    algorithm: type | None = None

    def put_into(self, config: Config) -> Config:
        if all(value is None for value in self):
            return config
        raw = with_arguments(config, self.rewards, self.data, self.eval_data)
        return load_config(with_algorithm(raw, self.algorithm) if self.algorithm else raw)


_NOTHING = Given()


class Subject(NamedTuple):
    """What is evaluated, and on which rows."""

    config: Config
    items: list[Item]
    run: Run | None = None  # None: the config's model, untrained


class Measured(NamedTuple):
    metrics: Metrics
    scores: EvalScores
    notes: list[str]  # which rows they come from
    too_long: list[int]  # the positions of the rows that were left out for their length
    samples: list[LoggedSample]  # all of them, if they are to be written


class Comparison(NamedTuple):
    own: Measured
    other: Measured
    differences: dict[str, tuple[float, float]]  # by metric: own - other, and its standard error


@contextmanager
def open_subject(
    source: ConfigSource,
    overrides: Iterable[str] = (),
    step: Step = None,
    stage: str | None = None,
    scored_as: Config | None = None,
    given: Given = _NOTHING,
) -> Iterator[Subject]:
    """For a comparison, the rewards and the environment of `scored_as` replace the source's own."""
    if given.algorithm and names_config(source):  # which then need not name one
        source = with_algorithm(read_raw(source), given.algorithm)
    with open_source(source, overrides, step, stage) as opened:
        if isinstance(opened, Run):
            yield _trained(_with_given(opened, given), _scoring(opened.config, scored_as), given)
        else:
            config = given.put_into(opened)
            yield _untrained(config.model_copy(update=_scoring(config, scored_as)), given)


def other_source(source: ConfigSource, against: str | int) -> tuple[ConfigSource, Step]:
    """What to compare with: a number or `best` is a step of the same run."""
    if not names_config(source) and (str(against).isdecimal() or against == "best"):
        return split_step(str(source))[0], against
    return str(against), None


def compare(own: Subject, other: Subject, file: ResponseFile | None = None) -> Comparison:
    """Both are evaluated here, and must hold out the same rows. `other` is `scored_as` `own`."""
    rows = [
        [(item.eval_set, item.columns or item.replies, item.images) for item in x.items]
        for x in (own, other)
    ]
    if ascii(rows[0]) != ascii(rows[1]):
        raise InputError("the two do not hold out the same rows; add data.eval=FILE")
    pairs = list(zip(own.items, other.items, strict=True))  # what either was trained on, both omit
    own = own._replace(
        items=[theirs if theirs.dropped == _TRAINED_ON else x for x, theirs in pairs]
    )
    other = other._replace(items=[x if x.dropped == _TRAINED_ON else theirs for x, theirs in pairs])
    first, second = _measured(own, bool(file)), _measured(other, bool(file))
    if not (names := [name for name in first.scores if name in second.scores]):
        raise InputError("the two have no reward or loss in common to compare")
    uneven = any(len(first.scores[name]) != len(second.scores[name]) for name in names)
    if uneven or first.too_long != second.too_long:
        raise InputError("the two leave out different rows as too long; add data.truncate=left")
    differences = {
        name: paired_difference(first.scores[name], second.scores[name]) for name in names
    }
    if file:
        file.write({"this": first.samples, "against": second.samples})
    return Comparison(first, second, differences)


def _scoring(config: Config, first: Config | None) -> dict[str, Any]:
    """The sections that `config` takes from `first`, so that their scores compare."""
    if first is None:
        return {}
    if config.has_environment != first.has_environment:
        raise InputError("only one of the two has an environment, so their scores do not compare")
    if config.classifies or not (first.rewards or first.has_environment):
        return {}
    sections = ["rewards", "sandbox", "env"] if first.has_environment else ["rewards", "sandbox"]
    if any(getattr(config, name) != getattr(first, name) for name in sections):
        notices.post("Both are scored with the rewards of the first")
    return {name: getattr(first, name) for name in sections}


def _with_given(run: Run, given: Given) -> Run:
    """The arguments count as overrides, but for held-out rows that are the run's own."""
    if given.algorithm and run.config.algorithm.name != "custom":
        raise InputError("algorithm is fixed by the run's training, so it cannot be changed")
    config = given.put_into(run.config)
    names = [name for name in ("rewards", "algorithm") if getattr(given, name) is not None]
    if given.eval_data is not None:
        rows = held_out_fingerprints(eval_items(config, given.eval_data))
        if rows.get("data.eval") != base_of_run(run).record.get("data.eval"):
            names.append("data.eval")
    return replace(run, config=config, overridden=(*run.overridden, *names))


def _check_rewards_at_hand(run: Run, record: Record) -> None:
    """Of a reward that `train` was passed, a run keeps only the name. A closure's finds nothing."""
    for number, reward in enumerate(run.config.rewards):
        dotted = f"rewards.{number}.path"
        if not isinstance(reward, FunctionReward) or run.overrides(dotted):
            continue
        if f"{recorded_name(dotted, run.config)}'s code" in record:
            try:
                reward.find()
            except InputError:
                raise InputError(
                    f"the reward '{reward.id}' was passed in memory; pass it to evaluate as "
                    f"rewards=, or add {dotted}=file.py:name"
                ) from None


def _trained(run: Run, scoring: dict[str, Any], given: Given) -> Subject:
    config, record = run.config, base_of_run(run).record
    if config.classifies:
        config.rewards = []
    sections = ("rewards", "env", "algorithm\\.(path|teacher)", "data")
    used = "|".join(name for name in sections if name not in scoring)
    if _has_reference(config):
        used += "|lora" if config.lora else "|model\\.adapter"
    (check_base if _has_reference(config) and not config.lora else check_result_base)(run)
    items = _held_out(run, given)
    is_own = config.data == run.stored.data and config.eval.max_rows == run.stored.eval.max_rows
    rows = held_out_fingerprints(items) if is_own else {}
    if config.data.eval_fraction:
        rows.pop("data.eval", None)  # which `_held_out` has checked
    check_inputs(run, used, rows)
    if scoring:  # the rewards decide how rows are read
        config = config.model_copy(update=scoring)
        items = _held_out(replace(run, config=config), given)
    allows_trained = run.overrides("data.train") and not config.data.train
    if (run.overrides("data") or config.train.resume == "force") and not allows_trained:
        items = _without_trained(run.stored, items, given.data)
    if not items and "data.eval" in record and not run.stored.data.holds_out:
        raise InputError(
            f"the run in {run.uri} was given its held-out rows in memory; pass them to evaluate "
            "as eval_data=, or add data.eval=FILE"
        )
    if not items:
        raise InputError(f"the run in {run.uri} held no data out; add data.eval=FILE")
    if "rewards" not in scoring:
        _check_rewards_at_hand(run, record)
    return Subject(config, list(with_gold_checked(config, items)), run)


def _untrained(config: Config, given: Given) -> Subject:
    if not config.data.holds_out and given.eval_data is None:
        raise InputError("these settings hold no data out; add data.eval=FILE")
    check_rewards_given(config, evaluates=True)
    config = as_at_step_0(config)
    if config.classifies:
        config.rewards = []
    if config.data.train or config.data.eval_fraction or given.data is not None:
        split = split_rows(config, given.data, given.eval_data)
        items, conversational = split.eval, split.conversational
    else:
        items = eval_items(config, given.eval_data)
        chats = config.data.system_prompt or config.env
        conversational = bool(chats) or any(item.conversational for item in items)

    import_libraries()
    from ray_rlhf.planning.plan import with_headers

    return Subject(with_headers(config, conversational), list(with_gold_checked(config, items)))


def _held_out(run: Run, given: Given) -> list[Item]:
    if not run.config.data.eval_fraction:
        return eval_items(run.config, given.eval_data)
    if (
        not (run.stored.data.train or run.config.data.train or run.config.has_environment)
        and given.data is None
    ):
        raise InputError(
            f"the run in {run.uri} held out a part of the rows that it was given in memory; pass "
            "those to evaluate as data=, or add data.eval=FILE"
        )
    as_trained = run.config.eval.model_copy(update={"seed": run.stored.eval_seed})
    split = split_rows(run.config.model_copy(update={"eval": as_trained}), given.data)
    stored = up_to_date(base_of_run(run).record, {}, run.stored, run.path)
    if stored.get("data.eval") != held_out_fingerprints([], split.held_out_hash)["data.eval"]:
        raise InputError(
            "data.train and data.eval_fraction no longer give the rows that the run held out, so "
            "some may have been trained on; add data.eval=FILE"
        )
    return split.eval


def _without_trained(trained: Config, items: list[Item], data: InMemory | None) -> list[Item]:
    """Mark the rows whose prompts are in the training set, so they are left out and counted."""
    try:
        prompts = training_prompts(trained, split_rows(trained, data))
    except InputError:
        notices.post("The run's training rows are not at hand, so these may include some of them")
        return items
    advice = "add data.train=null"
    return [
        replace(item, dropped=_TRAINED_ON, advice=advice) if item in prompts else item
        for item in items
    ]


def _has_reference(config: Config) -> bool:
    """Whether an evaluation compares the policy with the model that the run started from."""
    return not (config.classifies or isinstance(config.algorithm, SFTSettings | ILQLSettings))


def measure(subject: Subject, file: ResponseFile | None = None) -> Measured:
    measured = _measured(subject, bool(file))
    if file:
        file.write({None: measured.samples})
    return measured


def _measured(subject: Subject, every_sample: bool) -> Measured:
    with on_this_machine(subject.config) as config:
        run = subject.run and replace(subject.run, config=config)
        return _measure(config, subject.items, run, every_sample)


@waiting("Running the held-out rows")
def _measure(config: Config, items: list[Item], run: Run | None, every_sample: bool) -> Measured:
    from ray_rlhf import algorithms
    from ray_rlhf.cluster.inline import InlineWorkers
    from ray_rlhf.commands.restoring import restore_policy, trained_config
    from ray_rlhf.data.row_counts import RowCounts
    from ray_rlhf.data.tokenized import tokenize_held_out
    from ray_rlhf.driver.evaluation import evaluate
    from ray_rlhf.driver.rollouts import Rollouts
    from ray_rlhf.models.classifier import RewardModel
    from ray_rlhf.models.loading.base import base_skeleton
    from ray_rlhf.models.policy import Policy
    from ray_rlhf.planning.plan import encoder_of, with_longest_prompt
    from ray_rlhf.planning.special_tokens import check_embedded, rows_of
    from ray_rlhf.planning.teacher import with_teacher_placed
    from ray_rlhf.rewards.scorer import check_rewards

    config, counts = trained_config(run) if run else config, RowCounts()
    columns: dict[str, None] = {}
    base = base_skeleton(config.model, config.classifies)
    if config.distills:
        config = with_teacher_placed(with_values(config, {"algorithm.teacher_in": "scorer"}), base)
    encoder = encoder_of(base, config)
    held_out = tokenize_held_out(config, encoder, items, counts, columns)
    check_embedded(base, rows_of(held_out))
    check_rewards(config, columns)
    config = with_longest_prompt(config, held_out.longest_prompt)

    compares, policy = _has_reference(config), None
    if not config.classifies:
        policy = (
            restore_policy(run, compares) if run else Policy(model_spec(config), learning=False)
        )
    model = policy or RewardModel(model_spec(config), learning=False)
    offline = None if config.online else algorithms.build_offline(config.algorithm, model, model)
    version = not_auto(config.train.steps) if run else 0
    with closing(InlineWorkers.of_model(config, model, offline)) as workers:
        rollouts = Rollouts(config, workers)
        metrics, scores, samples = evaluate(rollouts, held_out, version, every_sample)
    too_long = [number for number, item in enumerate(items) if item.origin in counts.too_long]
    notes = [f"{len(held_out):,} rows", *counts.lines()]
    return Measured(metrics, scores, notes, too_long, samples if every_sample else [])
