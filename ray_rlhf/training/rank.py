"""A learner rank, which serves the driver's calls. Every rank gets every call.

The driver gets rank 0's results. A rank decides nothing, and writes none of the run's files.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from inspect import isgenerator
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from ray_rlhf.algorithms.offline import OfflineAlgorithm
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import OutOfMemory, RunError
from ray_rlhf.core.records import (
    PIECE_BYTES,
    CheckpointCounters,
    FilePiece,
    Finished,
    Held,
    Metrics,
    Request,
    Sample,
    Scores,
    TrainingExample,
    TrialAdapter,
    Trials,
    TrialWeights,
    TrunkOutput,
    Weighted,
    Weights,
)
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.rollout.protocol import Sampler, in_chunks
from ray_rlhf.training.model_runner import ModelRunner
from ray_rlhf.training.offline_loss import ExampleSums, held_out_sums
from ray_rlhf.training.sampler_check import check_vllm_gap, logprob_gap

if TYPE_CHECKING:  # it imports DeepSpeed, which the driver does not need
    from ray_rlhf.training.learner import Learner

Trunks = list[TrunkOutput | None]


class ModelRank:
    """The calls that only read the model. `eval` needs no more than these."""

    def __init__(self, runner: ModelRunner, offline: OfflineAlgorithm | None = None) -> None:
        self.runner, self.ranks, self.offline = runner, runner.ranks, offline
        self.sound = True  # false after an error that may have left the ranks out of step

    def serve(self, method: Callable[..., Any], arguments: Sequence[Any]) -> Iterator[Any]:
        """Yield the method's result, or each value that it yields."""
        try:
            with reporting_out_of_memory():
                result = method(self, *arguments)
                yield from result if isgenerator(result) else [result]
        except Exception as error:
            self.sound &= not isinstance(error, OutOfMemory) and self._survives(method)
            raise

    def weights(self, version: int) -> Weights:
        return Weights(version, self.runner.model.export_weights())

    def logprobs(
        self, samples: list[Sample], temperature: float, as_sampled: bool, reference: bool
    ) -> list[list[float]]:
        """Under top-k or top-p, the reference's are shifted as the policy's are."""
        samples, compute = self._with_trunks(samples), self.runner.compute_logprobs
        with self._at_temperature(temperature):
            found = compute(samples, reference=reference, as_sampled=as_sampled and not reference)
            logprobs = found.logprobs
            if reference and as_sampled and self.runner.model.top:
                logprobs = logprobs - compute(samples, as_sampled=True).log_mass
        pairs = zip(logprobs, samples, strict=True)
        return [row[: sample.response.length].tolist() for row, sample in pairs]

    def divergences(
        self, samples: list[Sample], teacher: list[list[float]] | None
    ) -> tuple[float, list[float]]:
        """The mean KL from the reference for a response, and each response's KL from the teacher.

        `teacher` is None without one, and empty if it is an adapter of this model.
        """
        samples, runner = self._with_trunks(samples), self.runner
        logprobs = runner.compute_logprobs(samples).logprobs
        reference = runner.compute_logprobs(samples, reference=True).logprobs
        kl = (logprobs - reference).sum(1).mean().item()
        if teacher is None:
            return kl, []
        return kl, (logprobs - runner.teacher_logprobs(samples, teacher)).sum(1).tolist()

    def held_out_sums(self, examples: list[TrainingExample]) -> list[ExampleSums]:
        assert self.offline
        with torch.no_grad():
            return held_out_sums(self.offline, self.runner, examples)

    def check_sampler(self, samples: list[Sample], temperature: float) -> None:
        """Raise if vLLM did not sample these from the policy."""
        with self._at_temperature(temperature):
            check_vllm_gap(self.runner, samples, logprob_gap(self.runner, samples))

    def _with_trunks(self, samples: list[Sample]) -> list[Sample]:
        return samples

    def _survives(self, method: Callable[..., Any]) -> bool:
        return True

    @contextmanager
    def _at_temperature(self, temperature: float) -> Iterator[None]:
        """Greedy log-probs, at a temperature of 0, are those with no top-k or top-p."""
        policy = self.runner.model
        usual = policy.temperature, policy.top
        policy.temperature = temperature or 1.0
        if not temperature and policy.top:
            policy.top = policy.top._replace(top_k=None, top_p=None)
        try:
            yield
        finally:
            policy.temperature, policy.top = usual


class LearnerRank(ModelRank):
    """Adds the calls that train the model, sample from it and save it.

    `build_sampler` makes a sampler on the learner's weights. `fetch` gets the trunk outputs that
    another worker has stored.
    """

    def __init__(
        self,
        learner: Learner,
        build_sampler: Callable[[], Sampler],
        fetch: Callable[[Any], Trunks] | None = None,
    ) -> None:
        offline = learner.algorithm if isinstance(learner.algorithm, OfflineAlgorithm) else None
        super().__init__(learner.runner, offline)
        self.learner, self.engine = learner, learner.engine
        self._build_sampler, self._fetch = build_sampler, fetch
        self.held: dict[int, Trunks] = {}  # of what this rank sampled, by the key of its `Held`
        self.trials: dict[int, LearnerRank] = {}  # of the batch that it is the host of, by number

    @cached_property
    def sampler(self) -> Sampler:
        return self._build_sampler()

    def add_trial(self, number: int, trial: LearnerRank) -> None:
        self.trials[number], trial.held = trial, self.held

    def remove_trial(self, number: int) -> None:
        self.trials.pop(number).close()

    def close(self) -> None:
        for number in list(self.trials):
            self.remove_trial(number)
        if "sampler" in vars(self):
            self.sampler.close()
        self.engine.close()

    def weights(self, version: int | Trials) -> Any:
        if not isinstance(version, Trials):
            return self.learner.weights(version)
        adapters = []
        for learner in (self.trials[number].learner for number in version.numbers):
            spec, payload = learner.spec.model, learner.weights().payload
            assert spec.lora
            adapters.append(TrialAdapter(payload, spec.lora.scale, spec.base.num_layers_unfrozen))
        return TrialWeights(adapters, version.slots)

    def learn(
        self, samples: list[Sample], scores: Scores, version: int, group_size: int
    ) -> Metrics:
        failed = [cause is not None for cause in scores.failures]
        return self.learner.learn(
            self._with_trunks(samples), scores.total, version, scores.teacher, failed, group_size
        )

    def learn_examples(self, examples: list[TrainingExample]) -> Metrics:
        return self.learner.learn_examples(examples)

    def learn_weighted(self, parts: list[Weighted], rate: float) -> Metrics:
        """One update, whose loss is minus the sum of all the weighted log-probs."""
        parts = [part._replace(samples=self._with_trunks(part.samples)) for part in parts]
        self.learner.begin_step(parts[0].samples[0].tokens)
        loss, norm = self.engine.update(lambda: sum(map(self._backward, parts)), rate)
        return {
            "loss": loss,
            "grad_norm": torch.nan if norm is None else norm,
            "learning_rate": rate,
            "updates/skipped": int(norm is None),
            **self.engine.metrics(),
            **hardware.peak_memory(),
        }

    def sample(
        self,
        version: int | Trials,
        requests: list[Request],
        size: int,
        key: int,
        live: Collection[int],
    ) -> Iterator[Finished]:
        """Each rank samples its own request. The chunks come from the ranks in turn.

        The trunk outputs stay here under `key`, for as long as later calls list that as `live`.
        """
        ranks, held = self.ranks, list[TrunkOutput | None]()
        for other in self.held.keys() - set(live):
            del self.held[other]
        self.held[key] = held
        chunks = self._sample(version, requests[ranks.rank : ranks.rank + 1], size)
        if ranks.world_size > 1 or version != self.learner.step:
            with self._raising_together():
                own = list(chunks)
            by_rank = ranks.all_gather([chunk.without_trunks() for chunk in own])
            by_rank[ranks.rank] = own
            chunks = filter(None, chain.from_iterable(zip_longest(*by_rank)))
        for chunk in chunks:
            held += [response.trunk for response in chunk.responses.values()]
            yield chunk.without_trunks()

    def release_memory(self) -> None:
        """Give back what torch has cached, so that vLLM can wake into it."""
        torch.cuda.empty_cache()
        self.ranks.all_gather(None)

    def checkpoint(self, counters: dict[str, Any]) -> Iterator[FilePiece | CheckpointCounters]:
        """The pieces of the tensors' file, and then the counters, with these among them."""
        state = self.learner.state()
        state.counters |= counters
        if self.ranks.is_main:
            yield from state.events()

    def export(self, base_name: str) -> Iterator[FilePiece]:
        """The files of the adapter, or of the whole model."""
        with TemporaryDirectory(prefix="ray-rlhf-") as folder:
            with self.engine.gathered():
                if not self.ranks.is_main:
                    return
                save_result(self.engine.model, Path(folder), base_name)
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                with path.open("rb") as file:
                    for _ in range(path.stat().st_size // PIECE_BYTES + 1):
                        yield FilePiece(str(path.relative_to(folder)), file.read(PIECE_BYTES))

    def _backward(self, part: Weighted) -> float:
        """Accumulate the part's gradient, and return its loss."""
        rows, loss = [row for row, weights in enumerate(part.weights) if any(weights)], 0.0
        with self._at_temperature(part.temperature):
            for batch in self.runner.sample_batches(rows or [0], part.samples):
                outputs = self.engine.forward(batch.sequences, as_sampled=part.as_sampled)
                weights = [x for row, span, _ in batch.pieces for x in part.weights[row][span]]
                share = -batch.weight * outputs.logprobs.new_tensor(weights) @ outputs.logprobs
                self.engine.backward(share + 0 * outputs.values.sum())  # ZeRO waits for a critic
                loss += share.item()
        return self.ranks.sum_metrics({"loss": loss})["loss"] if part.loss is None else part.loss

    def _sample(
        self, version: int | Trials, requests: list[Request], size: int
    ) -> Iterator[Finished]:
        with closing(ExitStack()) as stack:  # the latest weights return even after an error
            if isinstance(version, Trials):
                self.sampler.load(self.weights(version))
            elif version != self.learner.step:
                stack.enter_context(self.engine.using(self.learner.weights(version)))
            for request in requests:
                yield from in_chunks(self.sampler, request, size)

    def _with_trunks(self, samples: list[Sample]) -> list[Sample]:
        """Rank 0 fetches what the samplers stored, and each rank has what it sampled itself."""
        stored: dict[Any, Trunks] = {}
        found = []
        for sample in samples:
            if reference := sample.response.trunk_ref:
                if reference.holder not in stored:
                    stored[reference.holder] = self._trunks_in(reference.holder)
                trunks = stored[reference.holder]
                sample = sample.with_trunk(trunks[reference.position] if trunks else None)
            found.append(sample)
        return found

    def _trunks_in(self, holder: Any) -> Trunks:
        if isinstance(holder, Held):
            return self.held.get(holder.key, [])
        return self._fetch(holder) if self._fetch and self.ranks.is_main else []

    def _survives(self, method: Callable[..., Any]) -> bool:
        """After any other error, some rank or some sharded tensor may wait for a collective."""
        alone = self.ranks.world_size == 1 and self.engine.stage < 3
        return alone or method is LearnerRank.sample

    @contextmanager
    def _raising_together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. The block must have no collective."""
        try:
            yield
        except Exception as error:
            self.ranks.all_gather(_picklable(error))
            raise
        theirs: list[Exception | None] = self.ranks.all_gather(None)
        for other in filter(None, theirs):
            raise other


@contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise OutOfMemory("the learner ran out of GPU memory") from None


def _picklable(error: Exception) -> Exception:
    if isinstance(error, RunError | torch.OutOfMemoryError):
        return error
    return RunError("".join(traceback.format_exception(error)).rstrip())
