"""The sampler that calls vLLM. Its own process holds the adapters, but none of the base."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers as hf

from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Finished, Request, Response, Weights
from ray_rlhf.core.storage import local_path
from ray_rlhf.envs.pool import WorkerPool
from ray_rlhf.rollout.episode_source import EpisodeSource
from ray_rlhf.rollout.episodes import with_episode
from ray_rlhf.rollout.rows import Row, StopCriteria, last_turn
from ray_rlhf.rollout.uniforms import Uniforms
from ray_rlhf.rollout.vllm.adapter import ServedAdapter
from ray_rlhf.rollout.vllm.client import ServerDown
from ray_rlhf.rollout.vllm.images import ImagePrompt, ImagePrompts
from ray_rlhf.rollout.vllm.joined import JoinedServer
from ray_rlhf.rollout.vllm.server import Server
from ray_rlhf.rollout.vllm.started import StartedServer
from ray_rlhf.text.detokenizer import Detokenizer
from ray_rlhf.text.tokenizer import end_tokens

StartTurn = Callable[[Row], Future[Response]]
_BANNED = -100  # the lowest bias of a logit that vLLM takes


class VllmSampler:
    """Each turn of each row is one HTTP call, with token ids both ways. vLLM batches them."""

    def __init__(self, spec: SamplerSpec, log: Path | None = None) -> None:
        assert spec.vllm
        self.spec, self.vllm, episodes = spec, spec.vllm, spec.episodes
        with ExitStack() as stack:
            pool = WorkerPool(episodes.env, episodes.sandbox) if episodes else None
            if pool:
                stack.callback(pool.close)
            self.adapter = ServedAdapter(spec.model, spec.model.lengths, self.vllm.tensor_parallel)
            self.stop_criteria, self.images = self._stop_criteria(), ImagePrompts(spec.model.base)
            limits = self.adapter.limits
            self.episodes = pool and EpisodeSource(spec, pool, self.stop_criteria, limits)
            if self.episodes:
                stack.callback(self.episodes.close)
            self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="ray-rlhf-")))
            self.servers = self._servers(log if log and log.parent.is_dir() else None, stack)
            self.cleanup = stack.pop_all()

    def load(self, weights: Weights) -> None:
        self.weights = weights

    def generate(self, request: Request) -> Iterator[Finished]:
        """The servers have the adapter only meanwhile. Decode steps count the longest response."""
        limits = self.adapter.limits.with_response(request.max_new_tokens)
        tokens = limits.longest(max(map(len, request.prompts), default=0))
        for server in self.servers if tokens > self.adapter.max_tokens else ():
            server.make_room(tokens)
        for server in self.servers if self._may_have_images(request) else ():
            server.accept_images()
        with ExitStack() as stack:
            prefix = f".adapter-{self.weights.version}-"
            folder = Path(stack.enter_context(TemporaryDirectory(prefix=prefix, dir=self.folder)))
            folder.chmod(0o755)  # a joined server may be another user's
            self.adapter.write(self.weights, folder)
            for server in self.servers:
                stack.enter_context(server.serving(folder))
            threads = ThreadPoolExecutor(self.spec.rows * len(self.servers))
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            start_turn = self._turn_starter(threads)
            longest, sample = 0, self._episodes if request.tasks else self._turns
            for index, response in sample(request, start_turn):
                steps, longest = max(response.length - longest, 0), max(response.length, longest)
                yield Finished({index: response}, steps)
        for server in self.servers:
            server.rest()

    def close(self) -> None:
        self.cleanup.close()

    def _may_have_images(self, request: Request) -> bool:
        """An agent may send one in any call."""
        if self.episodes and self.episodes.endpoint and self.adapter.banned:
            return not isinstance(self.episodes.codec.processor, str)
        return any(request.images or ()) or any(task.prompt.images for task in request.tasks or ())

    def _servers(self, log: Path | None, stack: ExitStack) -> list[Server]:
        vllm = self.vllm
        if urls := vllm.server.urls:
            if log and vllm.run_is_local:  # other machines may see the run's folder
                self.folder = log.parents[1]
            return [JoinedServer(vllm.server, url, self.adapter) for url in urls]
        server = StartedServer(
            self.spec, self.adapter, log or self.folder / "vllm.log", self.folder
        )
        stack.callback(server.close)
        # On a shared GPU it starts with the first request, to size itself by what the others left.
        # So does a multimodal model's, as that request tells whether it needs its vision tower.
        if vllm.gpus in (0, 1) and not (vllm.shares_gpus or self.adapter.banned):
            with suppress(ServerDown):  # that request finds it dead, and starts it again
                server.bring_up()
        return [server]

    def _stop_criteria(self) -> StopCriteria:
        base = self.adapter.base
        with suppress(OSError):  # a model without weights has not read this file
            name, revision = local_path(self.spec.model.base.name), self.spec.model.base.revision
            base.model.generation_config = hf.GenerationConfig.from_pretrained(
                name, revision=revision or "main"
            )
        detokenizer = Detokenizer(base.tokenizer)
        return StopCriteria(end_tokens(base.tokenizer, base.model), detokenizer)

    def _turns(self, request: Request, start_turn: StartTurn) -> Iterator[tuple[int, Response]]:
        limits, indices = self.adapter.limits.with_response(request.max_new_tokens), {}
        sampling = replace(self.spec.sampling, temperature=request.temperature)
        for index, (prompt, seed) in enumerate(zip(request.prompts, request.seeds, strict=True)):
            room, images = limits.room(len(prompt)), request.images_of(index)
            row = Row(index, prompt, prompt, Uniforms(seed), False, room, sampling, images=images)
            indices[start_turn(row)] = index
        for turn in as_completed(indices):
            yield indices[turn], turn.result()

    def _episodes(self, request: Request, start_turn: StartTurn) -> Iterator[tuple[int, Response]]:
        assert self.episodes
        with self.episodes.start(request, range(len(request.prompts))) as episodes:
            for _ in episodes.independently(start_turn):
                for row, episode in episodes.take_finished().items():
                    yield row.index, with_episode(last_turn(row, self.stop_criteria), row, episode)

    def _turn_starter(self, threads: ThreadPoolExecutor) -> StartTurn:
        """A group's rows, and an episode's turns, go to the server that has their prompt cached."""
        servers = defaultdict[tuple[tuple[int, ...], Images], Server](cycle(self.servers).__next__)

        def start_turn(row: Row) -> Future[Response]:
            images = self.images(row.prompt, row.images) if row.images else None
            server = servers[tuple(row.prompt), row.images]
            return threads.submit(self._write_turn, server, row, images)

        return start_turn

    def _write_turn(self, server: Server, row: Row, images: ImagePrompt | None) -> Response:
        """Our own criteria end the turn: vLLM is asked to go on, or its surplus is dropped."""
        while row.room:
            ids, logprobs = server.complete(
                prompt=row.prompt + row.ids,
                images=images and images._replace(ids=images.ids + row.ids),
                logit_bias=dict.fromkeys(map(str, self.adapter.banned), _BANNED) or None,
                max_tokens=row.room,
                seed=int(row.uniforms[len(row.logprobs)] * 2**53),
                temperature=row.sampling.temperature,
                top_k=row.sampling.top_k or 0,
                top_p=row.sampling.top_p or 1,
                stop=list(row.sampling.stop[: server.max_stop_strings]),
                skip_special_tokens=False,
                stop_token_ids=list(self.stop_criteria.end_tokens),
                ignore_eos=True,
            )
            if not ids:
                raise RunError(f"{server.describe()} returned no tokens")
            for token, logprob in zip(ids, logprobs, strict=True):
                if row.room:
                    self.stop_criteria.append(row, token, logprob)
        return last_turn(row, self.stop_criteria)
