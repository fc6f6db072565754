"""Running any transformers language model in parts: trunk, branch and output head.

The model's own forward always runs, so it builds its masks, rotary tables and ALiBi as usual. A
part is skipped by replacing its `forward` for one call.
"""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.errors import InputError, first_line
from ray_rlhf.internals.torch import skipping_hooks
from ray_rlhf.models.attention.probe import probe_attention
from ray_rlhf.models.comparing import agree
from ray_rlhf.models.modules import decoder_blocks

logger = logging.getLogger(__name__)


class Backbone:
    """Token ids go in, and hidden states or logits come out, optionally from a recorded trunk.

    The constructor probes which shortcuts give the same result as the whole model, and refuses a
    model that cannot be trained on text.
    """

    def __init__(self, model: hf.PreTrainedModel, unfrozen: int) -> None:
        self.model = model
        self.seq2seq: bool = model.config.is_encoder_decoder
        self.accepts = inspect.signature(model.forward).parameters.keys()
        self._head = model.get_output_embeddings()
        if not isinstance(self._head, nn.Module):
            raise self._refusal("it has no output head")
        self._blocks = list(decoder_blocks(model))
        self._cut = 0 if unfrozen == -1 else len(self._blocks) - unfrozen
        # These hooks are permanent, because torch.compile cannot trace adding one.
        self._taps: dict[str, Tensor] | None = None
        self._head.register_forward_pre_hook(self._tap_hidden)
        self._blocks[self._cut - 1].register_forward_hook(self._tap_trunk)
        with torch.no_grad():
            try:
                self._probe()
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # a model's own code fails in many ways
                logger.info("the probe failed", exc_info=True)
                raise self._refusal(f"it fails on a few tokens ({first_line(error)})") from None
            self.layers, self._longest_packed = probe_attention(model, self.run, len(self._blocks))
        found = self.replays, self._plain_head, self._longest_packed
        logger.info("replay: %s; plain head: %s; packed up to: %s", *found)

    @property
    def replays(self) -> bool:
        """Whether replaying the trunk's recorded output saves any work."""
        return self._live < self._cut

    def packs(self, length: int) -> bool:
        """Whether rows of up to this length can run with our own attention."""
        return length <= self._longest_packed

    @property
    def start_token(self) -> int:
        """What a seq2seq model's decoder begins with."""
        configs = self.model.config, self.model.generation_config
        for name in "decoder_start_token_id", "bos_token_id":
            for config in configs:
                if (token := getattr(config, name, None)) is not None:
                    return token
        raise self._refusal("its config has no decoder_start_token_id")

    def run(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The output head's input, [rows, positions, width], and the model's other outputs."""
        seen = []

        def intercept(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            seen.append(args[0])
            return args[0][:, :0]

        with self._head.register_forward_pre_hook(intercept):
            output = self.model(**inputs)
        if not seen:
            raise self._refusal("it does not call its own output head")
        return seen[0], output

    def decode(self, **inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the head's input and the trunk's output, each [tokens, width]."""
        taps = self._taps = {}
        try:
            logits = self.model(**inputs, use_cache=False).logits
        finally:
            self._taps = None
        return logits.flatten(0, 1), taps["hidden"].flatten(0, 1), taps["trunk"].flatten(0, 1)

    def encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        output = self.model.get_encoder()(input_ids=ids, attention_mask=mask)
        self._encoder_output = type(output)
        return output[0]

    def text_inputs(
        self, ids: Tensor, encoded: Tensor | None, cached: bool = False
    ) -> dict[str, Any]:
        """The model's inputs for these tokens. A seq2seq model also needs what `encode` gave."""
        if not self.seq2seq:
            return {"input_ids": ids}
        inputs = {"decoder_input_ids": ids, "encoder_outputs": self._encoder_output(encoded)}
        # Without a mask or a cache, some decoders hide a pad token that the policy sampled.
        return inputs if cached else inputs | {"decoder_attention_mask": torch.ones_like(ids)}

    def logits(self, hidden: Tensor) -> Tensor:
        """[n, width] -> [n, vocabulary], up to a constant in each row."""
        return self._head(hidden) if self._plain_head else self._own_logits(hidden)

    @contextmanager
    def recording(self, wanted: bool = True) -> Iterator[list[Tensor]]:
        """Record the trunk's output of each call, if it is `wanted`."""
        record: list[Tensor] = []

        def keep(_: nn.Module, args: Any, output: Any) -> None:
            record.append(self._hidden_states(output))

        with self._blocks[self._cut - 1].register_forward_hook(keep) if wanted else nullcontext():
            yield record

    @contextmanager
    def replaying(self, recorded: Tensor) -> Iterator[None]:
        """In the block, skip the trunk and use its `recorded` output."""
        extras = list(self._extras or ())

        def carry(_: nn.Module, args: Any, out: tuple[Any, ...]) -> None:
            extras[:] = out[1:]

        with ExitStack() as stack:
            if self._live and extras:
                stack.enter_context(self._blocks[self._live - 1].register_forward_hook(carry))
            stack.enter_context(
                self._skipping(self._blocks[self._live : self._cut], extras, recorded)
            )
            yield

    @contextmanager
    def _skipping(
        self, blocks: list[nn.Module], extras: Sequence[Any], result: Tensor | None = None
    ) -> Iterator[None]:
        def stand_in(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            hidden = hidden_states if result is None else result
            return hidden if self._extras is None else (hidden, *extras)

        for block in blocks:
            vars(block).update(forward=stand_in, skipped=True)  # ZeRO-3 then need not fetch it
        try:
            yield
        finally:
            for block in blocks:
                del block.forward, block.skipped

    def _hidden_states(self, block_output: Any) -> Tensor:
        return block_output if self._extras is None else block_output[0]

    def _tap_hidden(self, _: nn.Module, args: tuple[Tensor]) -> None:
        if self._taps is not None:
            self._taps["hidden"] = args[0]

    def _tap_trunk(self, _: nn.Module, args: Any, output: Any) -> None:
        if self._taps is not None:
            self._taps["trunk"] = self._hidden_states(output)

    def _own_logits(self, hidden: Tensor, skip_blocks: bool = True) -> Tensor:
        """Logits from the model's own forward, for models that cap, scale or shift them."""
        token = torch.ones(1, 1, dtype=torch.long, device=hidden.device)
        blocks = self._blocks if skip_blocks else []
        with ExitStack() as stack:
            stack.enter_context(self._skipping(blocks, self._extras or ()))
            stack.enter_context(self._head.register_forward_pre_hook(lambda _, a: hidden[None]))
            # ZeRO-3's hooks would gather the blocks again for each chunk.
            stack.enter_context(skipping_hooks(blocks))
            return self.model(**self._probe_inputs(token)).logits[0]

    def _refusal(self, reason: str) -> InputError:
        name = f"{self.model.name_or_path} ({type(self.model).__name__})"
        return InputError(f"{name} cannot serve as a language model, as {reason}")

    def _probe_inputs(self, ids: Tensor) -> dict[str, Any]:
        encoded = self._encoded.expand(len(ids), -1, -1) if self.seq2seq else None
        return self.text_inputs(ids, encoded) | {"use_cache": False}

    def _probe(self) -> None:
        """Find out which shortcuts give exactly what the whole model gives."""
        ids = torch.arange(3, 11, device=self.model.device).view(2, 4)
        if self.seq2seq:
            self._encoded = self.encode(ids[:1], torch.ones_like(ids[:1]))
            ids[:, 0] = self.start_token
        inputs = self._probe_inputs(ids)
        outputs: list[Any] = []
        with self._blocks[self._cut - 1].register_forward_hook(
            lambda _, a, out: outputs.append(out)
        ):
            whole, _ = self.run(**inputs)
        self._check_trainable(ids, whole)
        plain = not outputs or isinstance(outputs[0], Tensor)
        self._extras = None if plain else (None,) * (len(outputs[0]) - 1)

        # The sampler can record a trunk that runs once, and gives a vector for each token.
        trunks = [self._hidden_states(output) for output in outputs]
        recordable = [trunk.shape[:-1] for trunk in trunks] == [ids.shape]
        # If the first block passes position biases to the others, it must still run.
        for self._live in (0, 1, self._cut) if recordable else (self._cut,):  # noqa: B020
            if not self.replays or self._replay_matches(trunks[0], inputs, whole):
                break

        scaled = whole[0] * 100  # a soft cap leaves small logits as they are
        right = self._own_logits(scaled, skip_blocks=False)
        self._plain_head = torch.equal(self._head(scaled), right)
        if not self._plain_head and not torch.equal(self._own_logits(scaled), right):
            raise self._refusal("its logits depend on more than its last hidden states")
        bare = self._plain_head and type(self._head) is nn.Linear and self._head.bias is None
        if bare and whole.dtype == self._head.weight.dtype == torch.bfloat16:
            self._head.forward = partial(_centred, self._head.weight, self._head.weight.mean(0))

    def _check_trainable(self, ids: Tensor, whole: Tensor) -> None:
        """Rows are padded on the right with no mask, so no later token or other row may matter."""
        if whole.shape[:-1] != ids.shape:
            raise self._refusal("it does not give one prediction for each token")
        if not whole.isfinite().all():
            raise self._refusal("its hidden states are not finite")
        changed = ids.clone()
        changed[0, -1], changed[1] = ids[0, -1] + 8, ids[1] + 8
        found, _ = self.run(**self._probe_inputs(changed))
        if not agree(found[0, :-1], whole[0, :-1], self.model.dtype):
            raise self._refusal("it is not causal: a token's state depends on later tokens")
        if any(one.requires_grad for block in self._blocks for one in block.parameters()):
            with torch.enable_grad():
                if not self.run(**self._probe_inputs(ids))[0].requires_grad:
                    raise self._refusal("no gradient reaches its blocks")

    def _replay_matches(self, trunk: Tensor, inputs: dict[str, Any], whole: Tensor) -> bool:
        try:
            with self.replaying(trunk):
                return torch.equal(self.run(**inputs)[0], whole)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False  # the branch needs more from the trunk than its hidden states


def _centred(weight: Tensor, mean_row: Tensor, hidden: Tensor) -> Tensor:
    """An output head for bfloat16 that subtracts each row's mean logit before rounding.

    Logits may all lie near -100, where bfloat16 steps by 0.5. The softmax is unchanged.
    """
    rows = hidden.flatten(0, -2)
    logits = torch.addmm(-(rows.detach() @ mean_row)[:, None], rows, weight.T)
    return logits.view(*hidden.shape[:-1], len(weight))
