"""Running any transformers language model in parts: trunk, branch and output head.

The model's own forward always runs, so it builds its masks, rotary tables and ALiBi as usual. A
part is skipped by replacing its `forward` for one call.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.internals.torch import skipping_hooks
from ray_rlhf.models.modules import decoder_blocks
from ray_rlhf.models.tracing import trace


class ModelParts:
    """Token ids go in, and hidden states or logits come out, optionally from a recorded trunk.

    Only `Backbone` builds one, and its probes find the attributes below.
    """

    _extras: tuple[None, ...] | None  # what a block returns after its hidden states, if a tuple
    _live: int  # how many of the trunk's blocks still run when its output is replayed
    _compared: list[int]  # the blocks that give a vector for each token
    _plain_head: bool  # whether the head alone gives the logits
    _encoded: Tensor  # any output of a seq2seq model's encoder

    def __init__(self, model: hf.PreTrainedModel, unfrozen: int) -> None:
        self.model = model
        self.seq2seq: bool = model.config.is_encoder_decoder
        self.accepts = inspect.signature(model.forward).parameters.keys()
        self._head = model.get_output_embeddings()
        if not isinstance(self._head, nn.Module):
            raise self._refusal("it has no output head")
        self._blocks = list(decoder_blocks(model))
        self.decoder_name = (trace(model).blocks or "").rpartition(".")[0]
        self.decoder = model.get_submodule(self.decoder_name)
        self.placeholder: int | None = getattr(model.config, "image_token_id", None)
        self._cut = self._cut_of(unfrozen)
        # These hooks are permanent, because torch.compile cannot trace adding one.
        self._taps: dict[Any, Tensor] | None = None
        self._head.register_forward_pre_hook(self._tap_hidden)
        self._trunk_hooks: dict[int, Any] = {}
        self._tap_trunks([self._cut])

    @property
    def replays(self) -> bool:
        """Whether replaying the trunk's recorded output saves any work."""
        return self._live < self._cut

    def trunk_part(self, depth: int) -> int | None:
        """Which of the outputs that lie side by side is this depth's, if it leaves a trunk."""
        cut = self._cut_of(depth)
        return list(self._trunk_hooks).index(cut) if cut else None

    def part_of(self, trunks: Tensor, part: int) -> Tensor:
        return trunks.chunk(len(self._trunk_hooks), -1)[part]

    def trunk_outputs(self, depths: Sequence[int], **inputs: Any) -> dict[int, Tensor]:
        """By depth, for those that leave a trunk. No block above the largest runs."""
        cuts = {
            depth: cut for depth in depths if (cut := self._cut_of(depth)) - 1 in self._compared
        }
        found: dict[int, Tensor] = {}

        def keep(depth: int, _: nn.Module, args: Any, output: Any) -> None:
            found[depth] = self._hidden_states(output)

        with ExitStack() as stack:
            for depth, cut in cuts.items():
                stack.enter_context(
                    self._blocks[cut - 1].register_forward_hook(partial(keep, depth))
                )
            stack.enter_context(
                self._skipping(self._blocks[max(cuts.values()) :], self._extras or ())
            )
            self.run(**inputs, use_cache=False)
        return found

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
        trunk = _side_by_side([taps[cut] for cut in self._trunk_hooks])
        return logits.flatten(0, 1), taps["hidden"].flatten(0, 1), trunk.flatten(0, 1)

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
        parts: list[Tensor] = []

        def keep(_: nn.Module, args: Any, output: Any) -> None:
            parts.append(self._hidden_states(output))
            if len(parts) == len(self._trunk_hooks):
                record.append(_side_by_side(parts))
                parts.clear()

        with ExitStack() as hooks:
            for cut in self._trunk_hooks if wanted else ():
                hooks.enter_context(self._blocks[cut - 1].register_forward_hook(keep))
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

    def _cut_of(self, unfrozen: int) -> int:
        return 0 if unfrozen == -1 else len(self._blocks) - unfrozen

    def _tap_trunks(self, cuts: list[int]) -> None:
        for hook in self._trunk_hooks.values():
            hook.remove()
        self._trunk_hooks = {
            cut: self._blocks[cut - 1].register_forward_hook(partial(self._tap_trunk, cut))
            for cut in cuts
        }

    def _tap_trunk(self, cut: int, _: nn.Module, args: Any, output: Any) -> None:
        if self._taps is not None:
            self._taps[cut] = self._hidden_states(output)

    def _own_logits(self, hidden: Tensor, skip_blocks: bool = True) -> Tensor:
        """Logits from the model's own forward, for models that cap, scale or shift them."""
        token = torch.ones(1, 1, dtype=torch.long, device=hidden.device)
        blocks = self._blocks if skip_blocks else []
        with ExitStack() as stack:
            stack.enter_context(self._skipping(blocks, self._extras or ()))
            stack.enter_context(self._head.register_forward_pre_hook(lambda _, a: hidden[None]))
            # ZeRO-3's hooks would gather the blocks again for each chunk.
            stack.enter_context(skipping_hooks(blocks))
            return self.model(**self._plain_inputs(token)).logits[0]

    def _refusal(self, reason: str) -> InputError:
        name = f"{self.model.name_or_path} ({type(self.model).__name__})"
        return InputError(f"{name} cannot serve as a language model, as {reason}")

    def _plain_inputs(self, ids: Tensor) -> dict[str, Any]:
        encoded = self._encoded.expand(len(ids), -1, -1) if self.seq2seq else None
        return self.text_inputs(ids, encoded) | {"use_cache": False}


def _side_by_side(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, -1) if outputs[1:] else outputs[0]
