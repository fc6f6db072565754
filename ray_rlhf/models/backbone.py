"""Probing which shortcuts a model can take, and refusing one that cannot be trained on text."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.models.attention.probe import probe_attention
from ray_rlhf.models.comparing import Comparer
from ray_rlhf.models.loading.base import Base
from ray_rlhf.models.matmul import centre_head
from ray_rlhf.models.parts import ModelParts
from ray_rlhf.models.probe_text import probe_rows
from ray_rlhf.models.recurrent.fused import choose_kernels

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 8  # in a row


class Fallback(NamedTuple):
    """A fast path that a model does not take."""

    message: str  # for the user, with the cause
    by_design: bool  # the architecture needs it, so it is no fault of ours or of the machine


class Backbone(ModelParts):
    """A model that runs in parts, with every shortcut that gives the whole model's result.

    Each shortcut that is given up is posted as a notice, and kept in `fallbacks`.
    """

    def __init__(self, base: Base, unfrozen: int) -> None:
        model = base.model
        super().__init__(model, unfrozen)
        self.fallbacks: dict[str, Fallback] = {}  # by the name of the fast path
        shards = base.shards
        self.comparer = Comparer(
            model.dtype, (lambda flag: shards.on_any_rank([flag])[0]) if shards else bool
        )
        text_config = model.config.get_text_config()
        self.vocabulary: int = getattr(text_config, "vocab_size", None) or len(base.tokenizer)
        rows = probe_rows(base.tokenizer, self.vocabulary, _PROBE_TOKENS)
        self.probe_text = torch.tensor(rows, device=model.device)
        choose_kernels(model)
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
        inputs = self._plain_inputs(self.probe_text[:2])
        with torch.no_grad(), self.block_outputs() as outputs:
            whole, _ = self.run(**inputs)
            trunks = [outputs[cuts[0] - 1]] if outputs.keys() >= {cut - 1 for cut in cuts} else []
            self._probe_replay(self.probe_text[:2], trunks, whole)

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
            whole, _ = self.run(**self._plain_inputs(ids))
        self._compared = [n for n, state in states.items() if state.shape[:-1] == ids.shape]
        self._check_trainable(text, [*(states[n] for n in self._compared), whole])
        plain = not outputs or isinstance(outputs[0], Tensor)
        self._extras = None if plain else (None,) * (len(outputs[0]) - 1)
        self._probe_replay(ids, [self._hidden_states(output) for output in outputs], whole)
        self._probe_head(whole[0, -2:])

    def _states(self, ids: Tensor) -> list[Tensor]:
        """The blocks' outputs, and then the head's input."""
        with self.block_outputs() as outputs:
            hidden, _ = self.run(**self._plain_inputs(ids))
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
                if not self.run(**self._plain_inputs(ids[:1, :half]))[0].requires_grad:
                    raise self._refusal("no gradient reaches its blocks")

    def _probe_replay(self, ids: Tensor, trunks: list[Tensor], whole: Tensor) -> None:
        """Find how many of the trunk's blocks must still run when its output is replayed."""
        cause = "the blocks above it need more from it than its hidden states"
        # If the first block passes position biases to the others, it must still run.
        choices = [live for live in (0, 1) if live < self._cut]
        if [trunk.shape[:-1] for trunk in trunks] != [ids.shape]:
            choices, cause = [], "it does not run once and give one vector for each token"
        for self._live in choices:
            if self._replay_matches(trunks[0], self._plain_inputs(ids), whole):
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
