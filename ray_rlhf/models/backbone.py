"""Running any transformers language model in parts: trunk, branch and output head.

The model's own forward always runs, so it builds its masks, rotary tables and ALiBi as usual. A
part is skipped by replacing its `forward` for one call.
"""

import inspect
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.internals.torch import skipping_hooks
from ray_rlhf.models.attention.probe import probe_attention
from ray_rlhf.models.comparing import Comparer
from ray_rlhf.models.loading.base import Base
from ray_rlhf.models.matmul import centre_head
from ray_rlhf.models.modules import decoder_blocks
from ray_rlhf.models.probe_text import probe_rows
from ray_rlhf.models.recurrent.fused import check_fused_kernels
from ray_rlhf.models.tracing import trace

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 8  # in a row


class Fallback(NamedTuple):
    """A fast path that a model does not take."""

    message: str  # for the user, with the cause
    by_design: bool  # the architecture needs it, so it is no fault of ours or of the machine


class Backbone:
    """Token ids go in, and hidden states or logits come out, optionally from a recorded trunk.

    The constructor probes which shortcuts give the same result as the whole model, and refuses a
    model that cannot be trained on text. Each shortcut that is given up is posted as a notice, and
    kept in `fallbacks`.
    """

    def __init__(self, base: Base, unfrozen: int) -> None:
        model = self.model = base.model
        self.fallbacks: dict[str, Fallback] = {}  # by the name of the fast path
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
        shards = base.shards
        self.comparer = Comparer(
            model.dtype, (lambda flag: shards.on_any_rank([flag])[0]) if shards else bool
        )
        text_config = model.config.get_text_config()
        self.vocabulary: int = getattr(text_config, "vocab_size", None) or len(base.tokenizer)
        rows = probe_rows(base.tokenizer, self.vocabulary, _PROBE_TOKENS)
        self.probe_text = torch.tensor(rows, device=model.device)
        check_fused_kernels(model)
        with torch.no_grad():
            try:
                self._probe()
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # a model's own code fails in many ways
                logger.info("the probe failed", exc_info=True)
                raise self._refusal(f"it fails on a few tokens ({first_line(error)})") from None
            packing = probe_attention(model, self.run, self._blocks, self.probe_text, self.comparer)
        self.layers, self.mixers, self._packing = packing.layers, packing.mixers, packing
        if not packing.layers:
            slower = "runs without packed batches and the paged KV cache"
            self.fall_back("packing", f"{slower}, as {packing.cause}", packing.by_design)
        found = self.replays, self._plain_head, packing.longest
        logger.info("replay: %s; plain head: %s; packed up to: %s", *found)

    @property
    def replays(self) -> bool:
        """Whether replaying the trunk's recorded output saves any work."""
        return self._live < self._cut

    @property
    def shares_prefixes(self) -> bool:
        """Whether a packed batch can hold a prefix once for several sequences."""
        return all(mixer.continues for mixer in self.mixers)

    @property
    def longest_packed(self) -> float:
        return self._packing.longest

    def cut_for(self, depths: Iterable[int]) -> None:
        """Serve adapters with these numbers of unfrozen blocks, in place of the one it began with.

        The trunk is then the smallest of theirs, and its output has all of theirs side by side.
        """
        cuts = sorted({self._cut_of(depth) for depth in depths} - {0}) or [0]
        self._cut = cuts[0]
        self._tap_trunks(cuts)
        inputs = self._probe_inputs(self.probe_text[:2])
        with torch.no_grad(), self.block_outputs() as outputs:
            whole, _ = self.run(**inputs)
            trunks = [outputs[cuts[0] - 1]] if outputs.keys() >= {cut - 1 for cut in cuts} else []
            self._probe_replay(self.probe_text[:2], trunks, whole)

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

    def packs(self, length: int) -> bool:
        """Whether rows of up to this length can run with our own attention."""
        longest, cause = self._packing.longest, self._packing.cause
        if 0 < longest < length:
            slower = f"runs rows of over {longest} tokens without packing and the paged KV cache"
            self.fall_back("long rows", f"{slower}, as {cause}")
        return length <= longest

    def fall_back(self, path: str, what: str, by_design: bool = True) -> None:
        """Tell the user once that a fast path is not taken. `what` follows the model's class."""
        if path not in self.fallbacks:
            message = f"{type(self.model).__name__} {what}. This costs only speed"
            self.fallbacks[path] = Fallback(message, by_design)
            notices.post(message)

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

    def rounding_otherwise(self) -> AbstractContextManager[None]:
        """A context in which passes round differently, to show `comparer` what rounding does."""
        return self.comparer.rounding_otherwise(self._blocks)

    @contextmanager
    def block_outputs(self) -> Iterator[dict[int, Tensor]]:
        """The latest output of each block that gives a vector for each token, by its number.

        A probe compares these too, since the first blocks have not amplified rounding yet.
        """
        outputs: dict[int, Tensor] = {}

        def keep(number: int, _: nn.Module, args: Any, output: Any) -> None:
            outputs[number] = output if isinstance(output, Tensor) else output[0]

        with ExitStack() as hooks:
            for number in self._compared:
                hook = self._blocks[number].register_forward_hook(partial(keep, number))
                hooks.enter_context(hook)
            yield outputs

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
            return self.model(**self._probe_inputs(token)).logits[0]

    def _refusal(self, reason: str) -> InputError:
        name = f"{self.model.name_or_path} ({type(self.model).__name__})"
        return InputError(f"{name} cannot serve as a language model, as {reason}")

    def _probe_inputs(self, ids: Tensor) -> dict[str, Any]:
        encoded = self._encoded.expand(len(ids), -1, -1) if self.seq2seq else None
        return self.text_inputs(ids, encoded) | {"use_cache": False}

    def _probe(self) -> None:
        """Find out which shortcuts give what the whole model gives."""
        text = self.probe_text.clone()
        if self.seq2seq:
            self._encoded = self.encode(text[:1], torch.ones_like(text[:1]))
            text[:, 0] = self.start_token
        ids = text[:2]
        outputs: list[Any] = []
        self._compared = list(range(len(self._blocks)))
        with (
            self._blocks[self._cut - 1].register_forward_hook(
                lambda _, a, out: outputs.append(out)
            ),
            self.block_outputs() as states,
        ):
            whole, _ = self.run(**self._probe_inputs(ids))
        self._compared = [n for n, state in states.items() if state.shape[:-1] == ids.shape]
        self._check_trainable(text, [*(states[n] for n in self._compared), whole])
        plain = not outputs or isinstance(outputs[0], Tensor)
        self._extras = None if plain else (None,) * (len(outputs[0]) - 1)
        self._probe_replay(ids, [self._hidden_states(output) for output in outputs], whole)
        self._probe_head(whole[0, -2:])

    def _states(self, ids: Tensor) -> list[Tensor]:
        """The blocks' outputs, and then the head's input."""
        with self.block_outputs() as outputs:
            hidden, _ = self.run(**self._probe_inputs(ids))
        return [*outputs.values(), hidden]

    def _check_trainable(self, text: Tensor, states: list[Tensor]) -> None:
        """Rows are padded on the right with no mask, so no later token or other row may matter."""
        ids, half = text[:2], text.shape[1] // 2
        if states[-1].shape[:-1] != ids.shape:
            raise self._refusal("it does not give one prediction for each token")
        if self.comparer.on_any_rank(not states[-1].isfinite().all()):
            advice = "; set model.dtype=float32" if self.model.dtype == torch.float16 else ""
            raise self._refusal(f"its hidden states are not finite{advice}")

        def early(whole: list[Tensor]) -> list[Tensor]:
            return [state[:1, :half] for state in whole]

        def again() -> list[Tensor]:
            with self.rounding_otherwise():
                return early(self._states(ids))

        changed = text[[0, 2]]
        changed[0, half:] = text[1, half:]
        if self.comparer.fault(early(self._states(changed)), early(states), again):
            raise self._refusal("it is not causal: a token's state depends on later tokens")
        if any(tensor.requires_grad for block in self._blocks for tensor in block.parameters()):
            with torch.enable_grad():
                if not self.run(**self._probe_inputs(ids[:1, :half]))[0].requires_grad:
                    raise self._refusal("no gradient reaches its blocks")

    def _probe_replay(self, ids: Tensor, trunks: list[Tensor], whole: Tensor) -> None:
        """Find how many of the trunk's blocks must still run when its output is replayed."""
        cause = "the blocks above it need more from it than its hidden states"
        # If the first block passes position biases to the others, it must still run.
        choices = [live for live in (0, 1) if live < self._cut]
        if [trunk.shape[:-1] for trunk in trunks] != [ids.shape]:
            choices, cause = [], "it does not run once and give one vector for each token"
        for self._live in choices:
            if self._replay_matches(trunks[0], self._probe_inputs(ids), whole):
                return
        self._live = self._cut
        if self._cut:
            self.fall_back("trunk replay", f"runs its frozen trunk again in every pass, as {cause}")

    def _replay_matches(self, trunk: Tensor, inputs: dict[str, Any], whole: Tensor) -> bool:
        try:
            with self.replaying(trunk):
                found, _ = self.run(**inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            logger.info("replaying the trunk fails", exc_info=True)
            return False
        return not self.comparer.fault([found], [whole], lambda: [self.run(**inputs)[0]])

    def _probe_head(self, hidden: Tensor) -> None:
        """Find out whether the head alone gives the logits of these states."""
        # A soft cap leaves small logits as they are, and large ones would overflow float16.
        largest = torch.cat([hidden, self._head(hidden)], 1).abs().max()
        scaled = hidden * (1e4 / largest.float()).clamp(max=100).item()

        def own() -> list[Tensor]:
            return [self._own_logits(scaled, skip_blocks=False)[None]]

        right, bare = own(), self._head(scaled[None])
        fits = bare.shape == right[0].shape
        self._plain_head = fits and not self.comparer.fault([bare], right, own)
        if not self._plain_head:
            if self.comparer.fault([self._own_logits(scaled)[None]], right, own):
                raise self._refusal("its logits depend on more than its last hidden states")
            slower = "computes logits by its own forward pass"
            self.fall_back("plain head", f"{slower}, as it caps, scales or masks its head's output")
        elif type(self._head) is nn.Linear and self._head.bias is None:
            weight = self._head.weight
            if hidden.dtype == weight.dtype and weight.dtype.itemsize == 2:
                centre_head(self._head)


def _side_by_side(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, -1) if outputs[1:] else outputs[0]
