"""What a sampler keeps for its episodes: the worker processes and, for an agent, the endpoint."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ray_rlhf.config.limits import Limits
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Request, Task
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.envs.episode import EpisodeRunner
from ray_rlhf.envs.pool import EnvProcess, WorkerPool
from ray_rlhf.rollout.agent_sequences import AgentSequences
from ray_rlhf.rollout.agents import AgentBackend, AgentEpisodes
from ray_rlhf.rollout.env_episodes import EnvEpisodes
from ray_rlhf.rollout.episodes import Episodes
from ray_rlhf.rollout.rows import Row, StopCriteria, last_turn
from ray_rlhf.rollout.uniforms import Uniforms
from ray_rlhf.serving.codec import CallCodec


class EpisodeSource:
    def __init__(
        self, spec: SamplerSpec, pool: WorkerPool, stop_criteria: StopCriteria, limits: Limits
    ) -> None:
        assert spec.episodes
        self.spec, self.sampling = spec.episodes, spec.sampling
        self.pool, self.stop_criteria, self.limits = pool, stop_criteria, limits
        tokenizer, ends = stop_criteria.detokenizer.tokenizer, stop_criteria.end_tokens
        self.codec = EpisodeCodec(self.spec.env, self.spec.data, tokenizer, ends, spec.model.base)
        self.calls = CallCodec(self.codec, self.spec.data)
        pool.ensure_started()
        self.backend, self.endpoint = AgentBackend(), None
        if self.spec.env.agent:
            from ray_rlhf.serving.endpoint import Endpoint  # FastAPI is slow to import

            expanded(self.spec.env, "env")  # so that its secrets are kept from the policy
            self.endpoint = Endpoint(self.backend)

    def close(self) -> None:
        self.pool.close()
        if self.endpoint:
            self.endpoint.close()

    @contextmanager
    def start(
        self,
        request: Request,
        wanted: Iterable[int],
        keeps_trunk: Callable[[], bool] = lambda: False,
    ) -> Iterator[Episodes]:
        """The request's `wanted` episodes. Those that are unfinished after the block are ended."""
        assert request.tasks
        self.pool.ensure_started()
        sampling = replace(self.sampling, temperature=request.temperature)
        limits = self.limits.with_response(request.max_new_tokens)
        spec = replace(self.spec, turn_tokens=request.max_new_tokens or self.spec.turn_tokens)

        def new_row(index: int, prompt: list[int], images: Images, sequence: int = 0) -> Row:
            seed = request.seeds[index]
            uniforms = Uniforms((*seed, sequence) if sequence else seed)
            row = Row(index, prompt, prompt, uniforms, keeps_trunk(), 0, sampling, images=images)
            row.multi_turn = True
            return row

        def new_runner(worker: EnvProcess | None, task: Task) -> EpisodeRunner:
            limit = limits.longest(len(task.prompt.ids))
            return EpisodeRunner(spec, self.codec, self.pool, worker, task, limit)

        def new_sequences(index: int, task: Task) -> AgentSequences:
            limit, own_row = limits.longest(len(task.prompt.ids)), partial(new_row, index)
            return AgentSequences(self.calls, self.stop_criteria, own_row, spec.turn_tokens, limit)

        tasks = {index: request.tasks[index] for index in sorted(wanted)}
        episodes: Episodes
        if self.endpoint:
            url = self.endpoint.base_url
            episodes = AgentEpisodes(tasks, self.pool, self.backend, url, new_sequences)
        else:
            read_turn = partial(last_turn, stop_criteria=self.stop_criteria)
            episodes = EnvEpisodes(tasks, self.pool, new_runner, new_row, read_turn)
        try:
            yield episodes
        finally:
            episodes.abandon()
