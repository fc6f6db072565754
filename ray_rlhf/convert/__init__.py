"""Other trainers' configs as ours."""

from pathlib import Path

from ray_rlhf.convert import axolotl, llama_factory, llm_qlora, trl, trlx, trlx_sweep
from ray_rlhf.convert.draft import Draft, read_theirs
from ray_rlhf.core.errors import InputError, first_line

# The first that recognises a file reads it. LLaMA-Factory names its model as TRL does.
_KINDS = {
    "a LLaMA-Factory config (with `model_name_or_path` and `stage`)": llama_factory,
    "a TRL config (with `model_name_or_path`)": trl,
    "an axolotl config (with `base_model` and `datasets`)": axolotl,
    "a trlx config (with `method` and `model.model_path`)": trlx,
    "a trlx sweep (with `tune_config`)": trlx_sweep,
    "an llm_qlora config (with `base_model` and `data.type`)": llm_qlora,
}


def convert(path: Path, trainer: str | None = None) -> str:
    """Our YAML, with comments on all that it lacks. `trainer` is the one a TRL config is for."""
    *others, last = _KINDS
    kinds = f"convert reads {', '.join(others)} or {last}, as YAML or JSON"
    try:
        draft = Draft(read_theirs(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{error}; {kinds}") from None
    kind = next((kind for kind, converter in _KINDS.items() if converter.recognises(draft)), None)
    if kind is None:
        raise InputError(f"{path} is of no known kind; {kinds}")
    if trainer and _KINDS[kind] is not trl:
        raise InputError(f"--trainer is for TRL's configs, and {path} is {kind}")
    try:
        trl.fill(draft, trainer) if trainer else _KINDS[kind].fill(draft)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path}: {error} is missing, at or near {draft.latest}") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: a value has the wrong type, at or near {draft.latest}: {first_line(error)}"
        ) from None
    return draft.text(kind.partition(" (")[0])
