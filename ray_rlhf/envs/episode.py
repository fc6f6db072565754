"""One episode: the policy's turns, and the tools' and the environment's answers."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, NamedTuple

from ray_rlhf.config.base import suggest
from ray_rlhf.config.env import PYTHON_TOOL
from ray_rlhf.config.limits import or_unlimited
from ray_rlhf.config.specs import EpisodeSpec
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Episode, Failure, Messages, Response, Task
from ray_rlhf.data.items import with_system_prompt
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.envs.forms import Observation, Step
from ray_rlhf.envs.images import with_images
from ray_rlhf.envs.pool import CallFailed, EnvProcess, WorkerPool
from ray_rlhf.envs.replies import result_message
from ray_rlhf.text.image_marks import WRITTEN, readable
from ray_rlhf.text.replies import Call


class Turn(NamedTuple):
    """A request to the sampler: append these tokens, and then let the policy write."""

    ids: list[int]  # the prompt at first, and later an observation
    room: int


# It yields what it waits for, and is sent the future's result or the turn's `Response`.
Play = Generator[Turn | Future[Any], Any, Any]


class EpisodeRunner:
    """`play` is a generator, so that one thread can run many episodes beside the decoding.

    `limit` is the most tokens that the episode may have. `worker` holds any state that it has.
    """

    def __init__(
        self,
        spec: EpisodeSpec,
        codec: EpisodeCodec,
        pool: WorkerPool,
        worker: EnvProcess | None,
        task: Task,
        limit: int,
    ) -> None:
        assert task.prompt.chat
        self.spec, self.settings, self.codec, self.pool = spec, spec.env, codec, pool
        self.worker, self.task, self.limit = worker, task, limit
        self.opening, self.arguments = task.prompt.chat
        self.tools = self.arguments.get("tools", [])
        self.names = [tool["function"]["name"] for tool in self.tools]
        longest = self.settings.max_observation_tokens
        self.longest_observation = limit // 4 if longest == "auto" else longest
        self.longest_prompt = or_unlimited(spec.data.max_prompt_tokens)
        self.record = Episode(task.prompt.ids, task.prompt.content)
        self.takes_text = False

    def play(self) -> Play:
        """Returns the `Episode`. A failure ends it, and is recorded there."""
        record = self.record
        try:
            if self.settings.path:
                yield from self._reset()
            yield from self._take_turns()
            if self.worker and self.settings.servers and record.tool_calls:
                yield self.pool.submit(self.worker, "an MCP server", "end_sessions")
            if self.settings.path:
                with_state = self.spec.returns_state
                reward, record.state = yield self._call("get_reward or close", "finish", with_state)
                record.reward = record.reward if reward is None else (record.reward or 0) + reward
        except CallFailed as failed:
            fatal = failed.kind == "raised" and not record.spans
            record.failure = Failure(str(failed), failed.kind == "timeout", fatal)
            record.truncated = True
            record.errors += failed.kind != "timeout"
        if not record.spans:  # the learner needs a token from every sample, even one left out
            record.prompt_ids, record.spans = self.task.prompt.ids, [(0, 1)]
            yield Turn(record.prompt_ids, 1)
        return record

    def _reset(self) -> Play:
        prompt, record, opening = self.task.prompt, self.record, readable(self.opening)
        row = prompt.columns | {"prompt": readable(prompt.content)}
        seen, self.takes_text = yield self._call(
            "reset", "reset", row, opening, self.task.group_seed
        )
        record.reward = 0.0 if self.takes_text else None
        if not seen and not prompt.text.strip():
            raise CallFailed("raised", "a row has no prompt, and `reset` returned none")
        if not seen or seen == opening:
            return
        if isinstance(seen, str):
            seen = self._cut_prompt({"content": seen})["content"]
            shown, escaped = (
                _appended(self.opening, form) for form in (seen, self.codec.escape(seen))
            )
            content = prompt.content
            record.prompt = content + seen if isinstance(content, str) else _appended(content, seen)
        else:
            seen = [own if own in opening else self._cut_prompt(own) for own in seen]
            try:
                record.prompt = with_images(seen, prompt.images)
            except InputError as error:
                raise CallFailed("raised", f"after `reset` {error}") from None
            shown = with_system_prompt(self.spec.data.system_prompt, record.prompt)
            escaped = [
                message
                if message in self.opening
                else message | {"content": self.codec.escape(message["content"])}
                for message in shown
            ]
        self.opening = shown
        record.prompt_ids = self.codec.prompt(escaped, self.arguments, prompt.images)
        if len(record.prompt_ids) >= self.limit:
            cause = f"after `reset` a prompt fills all {self.limit} tokens (env.max_tokens)"
            raise CallFailed("unusable", cause)
        if len(record.prompt_ids) > self.longest_prompt and not self.spec.data.truncates:
            raise CallFailed("unusable", "after `reset` a prompt is over data.max_prompt_tokens")

    def _take_turns(self) -> Play:
        record, history = self.record, list(self.opening)
        ids, appended = list[int](), record.prompt_ids
        for _ in range(self.settings.max_turns):
            ids += appended
            if len(ids) >= self.limit:
                notices.post(f"Some episodes are truncated at {self.limit} tokens (env.max_tokens)")
                break
            turn: Response = yield Turn(appended, min(self.spec.turn_tokens, self.limit - len(ids)))
            start = len(ids) - len(record.prompt_ids)
            record.spans.append((start, start + len(turn.ids)))
            message, calls = self.codec.parse(turn, ids, self.tools)
            record.messages.append(message)
            ids += turn.ids
            step = yield from self._answer(turn, message, calls)
            observed = _as_messages(step.observation)
            record.messages += (observed := [self._cut(answer) for answer in observed])
            if step.done:
                record.truncated = step.truncated or not turn.ended
                return
            observed = observed or [{"role": "user", "content": ""}]
            try:
                appended = self.codec.observation(history, turn.ids[-1], observed, self.arguments)
            except InputError as error:
                raise CallFailed("unusable", f"on an observation, {error}") from None
            history += self.codec.history(observed)
        record.truncated = True

    def _answer(self, turn: Response, message: dict[str, Any], calls: list[Call]) -> Play:
        """Returns a `Step`."""
        if calls:
            results = []
            for call in calls:
                self.record.tool_calls += 1
                text = yield from self._run(call)
                name = call.name if call.name in self.names else "unknown"  # a template may show it
                results.append(result_message(name, text, self.record.tool_calls))
            return Step(results, 0.0, done=False)
        if not self.takes_text:
            return Step(None, 0.0, done=True)
        step: Step = yield self._call("step", "step", turn.text)
        message["reward"], self.record.reward = step.reward, (self.record.reward or 0) + step.reward
        return step

    def _run(self, call: Call) -> Play:
        """Returns the observation's text."""
        if call.fault or call.name not in self.names:
            self.record.errors += 1
            return (
                call.fault
                or f"Error: there is no tool {call.name!r:.80}; {suggest(call.name, self.names)}"
            )
        seed = (*self.task.seed, self.record.tool_calls)
        who, sandboxed = f"the tool '{call.name}'", call.name == PYTHON_TOOL
        text, raised = yield self.pool.submit(
            self.worker, who, "call", *call[:2], seed, needs_core=sandboxed
        )
        self.record.errors += raised
        return text

    def _call(self, who: str, method: str, *arguments: Any) -> Future[Any]:
        return self.pool.submit(self.worker, f"the environment's {who}", method, *arguments)

    def _cut(self, message: dict[str, Any]) -> dict[str, Any]:
        what = "Observations", "env.max_observation_tokens"
        return self._shortened(message, self.longest_observation, *what)

    def _cut_prompt(self, message: dict[str, Any]) -> dict[str, Any]:
        """If the user asked for that. It leaves room for a turn, or half of a short episode."""
        if not self.spec.data.truncates:
            return message
        room = max(self.limit - self.spec.turn_tokens, self.limit // 2)
        room = min(room, self.longest_prompt) - len(self.task.prompt.ids)
        what = "Prompts from `reset`", "data.max_prompt_tokens"
        # The text around an image is cut, and never the image.
        texts = (
            message["content"].split(WRITTEN) if self.task.prompt.images else [message["content"]]
        )
        share = max(room, self.longest_observation) // max(len(list(filter(None, texts))), 1)
        kept = (self._shortened({"content": text}, share, *what)["content"] for text in texts)
        return message | {"content": WRITTEN.join(kept)}

    def _shortened(
        self, message: dict[str, Any], limit: int, what: str, key: str
    ) -> dict[str, Any]:
        if (text := self.codec.cut(message["content"], limit)) != message["content"]:
            notices.post(f"{what} that are too long lose their middle; see {key}")
        return message | {"content": text}


def _as_messages(observation: Observation) -> Messages:
    if isinstance(observation, list):
        return observation
    return [{"role": "user", "content": observation}] if observation else []


def _appended(messages: Messages, text: str) -> Messages:
    """The text is added to the last user message, or becomes a new one."""
    if messages and messages[-1]["role"] == "user":
        return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]
    return [*messages, {"role": "user", "content": text}]
