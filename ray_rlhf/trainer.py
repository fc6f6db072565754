"""The public `Trainer`, for a training loop of the user's own."""

import atexit
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from ray_rlhf.cluster.session import deferring_interrupts
from ray_rlhf.config import user_modules
from ray_rlhf.config.arguments import GivenRewards, with_arguments
from ray_rlhf.config.base import copied, not_auto, with_values
from ray_rlhf.config.loading import ConfigSource, load_config, read_raw, with_algorithm
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import learner_spec
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.records import Metrics, Sample, StepResult, Weighted
from ray_rlhf.core.storage import is_uri
from ray_rlhf.data.rows import InMemory, listed_rows
from ray_rlhf.driver.checks import check_own_gpus
from ray_rlhf.driver.given_rows import RowEncoder
from ray_rlhf.driver.interrupts import Interrupts
from ray_rlhf.driver.logged_samples import samples_to_log
from ray_rlhf.driver.metrics import step_metrics
from ray_rlhf.driver.opening import opened
from ray_rlhf.driver.replay import Replay
from ray_rlhf.driver.rollouts import Draw, ScoredBatch
from ray_rlhf.driver.running import running_alone
from ray_rlhf.driver.trajectories import (
    Origin,
    Scored,
    Trajectory,
    as_sample,
    checked_scores,
    group_size_of,
    loss_as_weights,
    scores_of,
    token_weights,
)
from ray_rlhf.planning.auto import as_stored
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.rewards.scorer import check_rewards
from ray_rlhf.training.lr_schedule import learning_rate as scheduled_rate
from ray_rlhf.training.rank import LearnerRank


class Trainer:
    """Loads a run's models once, and then samples, scores and learns as it is told.

    The arguments are those of `train`, but data, rewards and the algorithm are optional. It goes on
    from any checkpoint in the run's folder. Use it in a `with` block, or call `close`. A call that
    raises leaves the weights, the optimiser and `step` as they were.
    """

    def __init__(
        self,
        config: ConfigSource,
        overrides: Iterable[str] = (),
        *,
        rewards: GivenRewards | None = None,
        data: InMemory | None = None,
        eval_data: InMemory | None = None,
        algorithm: type | None = None,
    ) -> None:
        given = _settings(config, overrides, rewards, data, eval_data, algorithm)
        check_own_gpus(given)
        self._name, self._closed, say = secrets.token_hex(8), False, Terminal().say
        self._with_trunks: dict[Trajectory, Sample] = {}  # of the latest call of `sample`
        with ExitStack() as stack:
            self._opened = stack.enter_context(opened(given, data, eval_data, open_ended=True))
            _check_schedule(self._opened.plan.config, bool(self._opened.plan.data.train))
            with self._opened.logs.capturing():
                run = self._run = stack.enter_context(
                    running_alone(self._opened, say, Interrupts())
                )
                say(*run.plan.describe(steps=False), *self._opened.notes, *_unused(run.config))
                say(f"The run's folder is {run.folder.uri}", *self._opened.start.notes)
                run.rewind()
                self._replay = Replay(run, on_restart=self._with_trunks.clear)
                self._replay.attempt(run.tell_notices)
            self._code = stack.enter_context(user_modules.set_aside())
            self._stack = stack.pop_all()
        self._config, self._rows = run.config, RowEncoder(run.plan.config)
        self._check_columns = cache(lambda columns: check_rewards(run.config, columns))
        # The latest step's record, for as long as it lacks an evaluation.
        self._unevaluated: StepResult | None = StepResult(0, {}, [], [])
        if run.checkpoint:
            self._unevaluated = run.folder.journal.unevaluated(run.step)
        self._begin_step()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *raised: Any) -> None:
        self._close(*raised)

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._replay.step

    @property
    def config(self) -> Config:
        """A copy of the run's settings, with `auto` resolved."""
        return copied(self._config)

    @property
    def output_dir(self) -> Path | str:
        """The run's folder, or its URI."""
        uri = self._run.folder.uri
        return uri if is_uri(uri) else Path(uri)

    def batch(self) -> list[Any]:
        """The rows of the run's data that `train` would take for the next step."""
        self._check_open()
        if not self._run.plan.data.train:
            raise InputError("the run has no rows of its own; give data.train or `data`")
        return self._run.rows(self.step + 1)

    def sample(
        self, prompts: InMemory, n: int | None = None, max_new_tokens: int | None = None
    ) -> list[Trajectory]:
        """`n` new samples for each prompt from the latest weights, with a prompt's adjacent.

        By default `n` is `rollout.samples_per_prompt`.
        """
        config = self._config
        with self._calling():
            self._check_writes_text("sample")
            if config.learner.zero_stage == 3 and "rollout" not in config.roles:
                raise InputError(
                    "with learner.zero_stage: 3, an offline run needs rewards to sample"
                )
            size = config.group_size if n is None else _count(n, "n")
            limit = None if max_new_tokens is None else _count(max_new_tokens, "max_new_tokens")
            encoded = self._rows.prompts(listed_rows(prompts, "prompts"))
            draw = Draw.for_step(config, encoded, self.step + 1, self.step, self._draws)
            draw = replace(draw, group_size=size, max_new_tokens=limit)
            self._with_trunks.clear()
            drawn, timings, _ = self._replay.attempt(lambda: self._run.rollouts.sample(draw))
        self._draws += 1
        origin = Origin(self._name, self.step, size, timings)
        samples = [Trajectory(x.with_trunk(None), origin, index) for index, x in enumerate(drawn)]
        self._with_trunks.update(zip(samples, drawn, strict=True))
        return samples

    def score(self, samples: Iterable[Trajectory]) -> list[float | None]:
        """The weighted sum of the run's rewards for each sample; None where none applies."""
        config = self._config
        with self._calling():
            own = self._own(samples)
            if not (config.has_training_reward or config.distills) or "scorer" not in config.roles:
                raise InputError("the run has no rewards; give `rewards`, or use your own scores")
            plain = [sample._sample for sample in own]
            self._check_columns(frozenset(name for x in plain for name in x.prompt.columns))
            scores = self._replay.attempt(lambda: self._run.rollouts.score(plain, self.step + 1))
        scored = Scored(plain, scores, group_size_of(own) or 1)
        for row, sample in enumerate(own):
            sample._scored = scored, row
        return list(scores.total)

    def learn(
        self, samples: Iterable[Any], scores: Sequence[float | None] | None = None
    ) -> Metrics:
        """One step of the run's algorithm. Without `scores`, the run's rewards give them.

        An offline algorithm takes rows in place of samples.
        """
        config = self._config
        with self._calling():
            if self._parts:
                raise InputError("forward_backward has begun a step, so call optim_step first")
            self._check_steps_left()
            if not config.online:
                return self._learn_offline(samples, scores)
            own = self._own(samples)
            size, totals = self._group_size(own), self._totals(own, scores)
            scored = scores_of(config, own, totals)
            version, timings = min(x._origin.step for x in own), own[-1]._origin.timings

            def update() -> Metrics:
                batch = ScoredBatch(self._samples(own), scored, version, timings)
                return self._run.learn(batch, size)

            return self._take_step(update, Scored([x._sample for x in own], scored, size))

    def forward_backward(
        self,
        samples: Iterable[Any],
        weights: Any = None,
        loss: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        """Add samples, or rows in any format of SFT, to the step that `optim_step` takes.

        Their loss is minus the weighted log-probs, as a mean over the step's tokens. `weights` has
        a number or a list for each sample. Or `loss` takes a tensor of log-probs for each sample,
        and returns the number to minimise.
        """
        with self._calling():
            self._check_writes_text("forward_backward")
            if self._config.algorithm.learns_from == "scores":
                raise InputError("forward_backward cannot train ILQL's heads; use `learn`")
            if self._config.lora and self._config.lora.dropout:
                raise InputError("forward_backward has no dropout, so lora.dropout should be 0")
            if loss is not None and (weights is not None or not callable(loss)):
                raise InputError("give either weights, or a function as the loss")
            own, part = self._part(samples)
            if loss is None:
                part = part._replace(weights=token_weights(weights, part.samples))
            else:
                value, gradients = loss_as_weights(loss, self._logprobs(own, part, False))
                part = part._replace(weights=gradients, loss=value)
            self._parts.append((own, part))

    def optim_step(self, learning_rate: float | None = None) -> Metrics:
        """Update the weights by all that `forward_backward` has added since the last step."""
        with self._calling():
            if not self._parts:
                raise InputError("there is no gradient; call forward_backward before optim_step")
            if learning_rate is None:
                self._check_steps_left()
                learning_rate = scheduled_rate(
                    learner_spec(self._config).optimizer.schedule, self.step + 1
                )
            if not (isinstance(learning_rate, Real) and 0 <= learning_rate < math.inf):
                raise InputError(f"learning_rate should be at least 0, not {learning_rate!r:.80}")
            rate, parts = float(learning_rate), _averaged(self._parts)
            tokens = {"tokens": sum(len(row) for _, part in parts for row in part.weights)}

            def update() -> Metrics:
                sent = [self._to_send(own, part) for own, part in parts]
                return self._run.update(LearnerRank.learn_weighted, sent, rate) | tokens

            # The rewards to log are those of all that was scored, and not only of what was kept.
            scored = (x._scored[0] for own, _ in parts for x in own if x._scored)
            return self._take_step(update, *dict.fromkeys(scored))

    def logprobs(self, samples: Iterable[Any], reference: bool = False) -> list[list[float]]:
        """The log-prob of each token of each response, under the policy or under its reference."""
        with self._calling():
            self._check_writes_text("logprobs")
            return self._logprobs(*self._part(samples), reference)

    def evaluate(self) -> Metrics:
        """The metrics on the held-out data. They are logged with the latest step."""
        run = self._run
        with self._calling():
            if not run.plan.data.held_out:
                raise InputError("the run holds no data out; give data.eval or `eval_data`")
            latest = self._unevaluated or StepResult(self.step, {}, [], [])
            result = self._replay.attempt(lambda: run.evaluated(latest))
            if self._unevaluated:
                self._replay.attempt(lambda: run.record(result))
                self._unevaluated = None
        return {name: value for name, value in result.metrics.items() if name.startswith("eval/")}

    def save(self) -> None:
        """Write a checkpoint. That also happens every `train.checkpoint_every` steps."""
        with self._calling():
            self._replay.save()

    def close(self) -> None:
        """Write a checkpoint, the result and the report, and end the workers."""
        self._close(None, None, None)

    def _close(self, *raised: Any) -> None:
        """The report and the trackers learn of an error that ended the user's block."""
        if self._closed:
            return
        self._closed, run = True, self._run
        atexit.unregister(self.close)
        with self._opened.logs.capturing(), self._stack:
            if self._parts:
                run.say(
                    "The last calls of forward_backward are not used, as no optim_step followed"
                )
            if self.step:
                with user_modules.frozen(self._code):
                    self._write_result()
            self._stack.__exit__(*raised)

    def _write_result(self) -> None:
        run, config = self._run, self._config
        try:
            self._replay.save()
        except RunError as error:
            raise RunError(f"the steps after step {run.saved} are not saved, as {error}") from None
        if not config.train.depends_on_steps:
            config = with_values(config, {"train.steps": self.step})
        run.folder.replace_settings(as_stored(config, self._opened.plan.config))
        self._replay.attempt(run.finish)

    def _learn_offline(self, rows: Iterable[Any], scores: object) -> Metrics:
        listed = listed_rows(rows, "rows")
        if scores is not None or isinstance(listed[0], Trajectory):
            raise InputError(
                f"{self._config.algorithm.name} learns from rows, and not from scored samples; "
                "use forward_backward, or an online algorithm"
            )
        examples = self._rows.examples(listed)
        return self._take_step(lambda: self._run.learn_examples(examples))

    def _take_step(self, update: Callable[[], Metrics], *scored: Scored) -> Metrics:
        """A first Ctrl-C takes effect once the step is taken and recorded."""
        config, began = self._config, self._began
        with deferring_interrupts():
            metrics, logged = self._replay.take_step(update), []
            self._begin_step()
            if scored:
                whole = Scored.joined(config, scored)
                metrics |= step_metrics(whole.samples, whole.scores, whole.group_size)
                logged = samples_to_log(config, whole.samples, whole.scores)
            metrics["time/step"] = self._began - began
            result = self._unevaluated = StepResult(self.step, dict(metrics), logged, [])
            self._replay.attempt(lambda: self._run.record(result))
            if (every := config.train.checkpoint_every) and self.step % every == 0:
                self._replay.save()
        return metrics

    def _begin_step(self) -> None:
        self._parts: list[tuple[list[Trajectory], Weighted]] = []
        self._draws, self._began = 0, perf_counter()
        self._with_trunks.clear()

    def _part(self, given: Iterable[Any]) -> tuple[list[Trajectory], Weighted]:
        """Samples have the log-probs of the distribution that they were drawn from."""
        listed = listed_rows(given, "samples")
        if any(isinstance(each, Trajectory) for each in listed):
            own, temperature = self._own(listed), self._config.rollout.temperature
            return own, Weighted([sample._sample for sample in own], [], temperature, True)
        examples = self._rows.responses(listed)
        return [], Weighted([as_sample(each.sequences[0]) for each in examples], [], 1.0, False)

    def _to_send(self, own: list[Trajectory], part: Weighted) -> Weighted:
        return part._replace(samples=self._samples(own)) if own else part

    def _samples(self, own: list[Trajectory]) -> list[Sample]:
        return [self._with_trunks.get(sample, sample._sample) for sample in own]

    def _logprobs(
        self, own: list[Trajectory], part: Weighted, reference: bool
    ) -> list[list[float]]:
        def compute() -> list[list[float]]:
            samples, _, temperature, as_sampled, _ = self._to_send(own, part)
            call = self._run.workers.call
            return call(LearnerRank.logprobs, samples, temperature, as_sampled, reference)

        return self._replay.attempt(compute)

    def _totals(self, own: list[Trajectory], scores: object) -> list[float | None]:
        totals = self.score(own) if scores is None else checked_scores(scores, len(own))
        if self._config.scorer_has_teacher and not all(sample._scored for sample in own):
            self.score(own)
        if totals.count(None) == len(totals) and not self._config.distills:
            raise InputError("no sample has a score, so the step would have no gradient")
        return totals

    def _group_size(self, own: list[Trajectory]) -> int:
        size, algorithm = group_size_of(own) or 1, self._config.algorithm
        if size < (least := getattr(algorithm, "smallest_group", 1)):
            raise InputError(
                f"{algorithm.name} compares the samples of one prompt, so each prompt needs the "
                f"same number of adjacent samples, and at least {least}"
            )
        return size

    def _own(self, samples: Iterable[Any]) -> list[Trajectory]:
        listed = listed_rows(samples, "samples")
        for row, sample in enumerate(listed):
            if not isinstance(sample, Trajectory):
                raise InputError(f"samples[{row}] is not from `sample`: {sample!r:.80}")
            if sample._origin.trainer != self._name:
                raise InputError(f"samples[{row}] is from another trainer")
        return listed

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._check_open()
        with self._opened.logs.capturing(), user_modules.frozen(self._code):
            try:
                yield
            finally:
                self._run.tell_notices()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("the trainer is closed; a new one on its folder goes on from there")

    def _check_writes_text(self, method: str) -> None:
        if self._config.classifies:
            raise InputError(f"{method} needs a language model, and this is a reward model")

    def _check_steps_left(self) -> None:
        train = self._config.train
        if train.schedule != "constant" and self.step >= not_auto(train.steps):
            raise InputError(f"the {train.schedule} schedule ended at step {train.steps}")


def _settings(
    config: ConfigSource,
    overrides: Iterable[str],
    rewards: GivenRewards | None,
    data: InMemory | None,
    eval_data: InMemory | None,
    algorithm: type | None,
) -> Config:
    if "stages" in (raw := read_raw(config)):
        raise InputError("a Trainer takes one run's settings, and these are a pipeline's")
    raw = with_algorithm(raw, algorithm) if algorithm else {"algorithm": {"name": "grpo"}} | raw
    return load_config(with_arguments(load_config(raw, overrides), rewards, data, eval_data))


def _check_schedule(config: Config, has_rows: bool) -> None:
    if config.train.depends_on_steps and config.train.steps == "auto" and not has_rows:
        raise InputError("train.steps: is needed for the schedule, as the run has no rows to count")


def _unused(config: Config) -> list[str]:
    """A note on the settings that belong to the loop of `train`."""
    given = {
        "callbacks": config.callbacks,
        "train.patience": config.train.patience,
        "rollout.max_staleness": config.rollout.max_staleness,
        "algorithm.dynamic_sampling": getattr(config.algorithm, "dynamic_sampling", False),
    }
    names = [name for name, value in given.items() if value]
    return [f"Not used in your own loop: {', '.join(names)}"] if names else []


def _count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} should be a whole number from 1, not {value!r:.80}")
    return int(value)


def _averaged(
    parts: list[tuple[list[Trajectory], Weighted]],
) -> list[tuple[list[Trajectory], Weighted]]:
    """Divide the weights by the step's tokens. A user's own loss stays as it is."""
    tokens = sum(len(row) for _, part in parts if part.loss is None for row in part.weights)
    return [
        (own, part if part.loss is not None else part.divided_by(tokens)) for own, part in parts
    ]
