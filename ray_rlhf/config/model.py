"""Settings of the model and its adapter."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ray_rlhf.config.base import Auto, Count, NonNegative, Positive, Quantization, Settings, Text
from ray_rlhf.config.marks import Effect, Mark


class Headers(Settings):
    """The text that opens each turn of a conversation, if the tokenizer has no chat template."""

    system: Annotated[str, Mark.VERBATIM] = "### System:\n"
    """Before a system prompt."""
    user: Annotated[str, Mark.VERBATIM] = "### User:\n"
    """Before a user's turn."""
    response: Annotated[str, Mark.VERBATIM] = "### Response:\n"
    """Before a response."""


class ModelSettings(Settings):
    name: Annotated[Text, Mark.RUN, Effect.TENSORS]
    """Hub id or folder of a causal or seq2seq model, with safetensors weights; for a reward model,
    a decoder or an encoder. Give a run's folder to load its trained model."""
    revision: Text | None = None
    """The hub model's branch, tag or commit. It is [pinned](resuming.md#inputs-from-the-hub) to a
    commit. null: that of the run being resumed or continued, or else the latest."""
    adapter: Annotated[Text | None, Mark.RUN] = None
    """A plain LoRA adapter (folder or hub id) or a run to start from. It stays frozen, and is part
    of the reference."""
    adapter_revision: Text | None = None
    """As `revision`, for an `adapter` on the hub."""
    allow_other_base: Annotated[bool, Mark.UNRECORDED] = False
    """Accept an adapter that was trained on another model than `name`."""
    num_layers_unfrozen: Annotated[int, Effect.TENSORS] = -1
    """How many decoder blocks train, from the top; -1 is all, and 0 only a reward model's head.
    Fewer is faster."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto: bfloat16 where the hardware computes it natively, or else float16 with
    [loss scaling](memory.md#float16) on a GPU and float32 on a CPU. Trained weights are float32."""
    quantization: Quantization = "none"
    """Quantises the frozen base with bitsandbytes, for both learner and sampler."""
    double_quantization: bool = False
    """Stores NF4's scales in 8 bits, so a weight takes 4.1 bits instead of 4.5."""
    quantize_experts: bool = True
    """Whether `quantization` covers a mixture's fused experts."""
    chat_template: Annotated[Text | None, Mark.TEMPLATE, Effect.TENSORS] = None
    """A Jinja file, a JSON file with a `chat_template`, or a model whose template to use."""
    chat_template_revision: Text | None = None
    """As `revision`, for a `chat_template` on the hub."""
    headers: Headers | Auto | None = "auto"
    """The text that opens each turn if the tokenizer has no chat template. auto: only if the data
    has conversations; null: never."""
    processor: dict[str, Any] = Field(default_factory=dict)
    """Options of the model's own [image processor](images.md#an-images-tokens), such as `size`,
    `max_pixels` or `do_image_splitting`."""
    eos_token: Annotated[Text | None, Mark.VERBATIM] = None
    """A token of the vocabulary that ends a response."""
    special_tokens: Annotated[list[Text] | Auto | None, Mark.UNRECORDED] = "auto"
    """Tokens that the model [may not have learned](data.md#new-and-untrained-tokens). They get
    embeddings if they have none, and SFT trains those that were never trained. auto: the
    tokenizer's added tokens that the data uses."""
    trust_remote_code: Annotated[bool, Mark.UNRECORDED] = False
    """Run the model repository's own code."""

    @field_validator("quantization", mode="before")
    @classmethod
    def _null_is_none(cls, given: object) -> object:
        return "none" if given is None else given

    @field_validator("num_layers_unfrozen")
    @classmethod
    def _counts_blocks(cls, count: int) -> int:
        if count < -1:
            raise ValueError(f"should be a number of blocks, or -1 for all, not {count}")
        return count


class LoraSettings(Settings):
    rank: Count = 16
    """LoRA's rank (PEFT's `r`)."""
    alpha: Annotated[Positive, Effect.TRAINING] = 32
    """LoRA's alpha."""
    scaling: Annotated[Literal["linear", "rsqrt"], Effect.TRAINING] = "linear"
    """`linear` scales the update by alpha / rank, and `rsqrt` (rsLoRA) by alpha / √rank."""
    targets: Literal["all", "attention", "mlp"] | Annotated[list[Text], Field(min_length=1)] = "all"
    """The linear layers to adapt in each unfrozen block: a group, or a list of module names."""
    expert_rank: Count | None = None
    """Also adapts a mixture's fused experts, each at this rank and with the same scale as the other
    layers. null leaves them frozen."""
    dropout: Annotated[NonNegative, Field(lt=1), Effect.TRAINING] = 0.0
    """Dropout on the adapter's inputs. Offline only: online, the learner would disagree with the
    sampler."""
    init: Literal["default", "gaussian", "loftq", "calibrated"] = "default"
    """`default` is PEFT's initialisation. `loftq` and `calibrated` correct a quantised base's
    error."""
    loftq_rounds: Count = 5
    """LoftQ's iterations of fitting and quantising."""
    calibration_rows: Annotated[Count, Effect.TRAINING] = 32
    """Training rows that `calibrated` reads."""
    init_from: Annotated[Text | None, Mark.RUN] = None
    """An adapter of the same rank to initialise this one from. The reference includes those initial
    weights."""
    init_from_revision: Text | None = None
    """As `model.revision`, for an `init_from` on the hub."""

    @property
    def corrects(self) -> bool:
        """Whether it is initialised to correct the base's quantisation error."""
        return self.init in ("loftq", "calibrated")

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.scaling == "rsqrt" else self.rank)
