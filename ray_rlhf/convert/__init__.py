"""Other trainers' configs as ours."""

from pathlib import Path

from ray_rlhf.config.syntax import read_yaml
from ray_rlhf.convert import llm_qlora, trl, trlx, trlx_sweep
from ray_rlhf.convert.draft import Draft
from ray_rlhf.errors import InputError, first_line

_KINDS = {
    "a TRL config (with `model_name_or_path`)": trl,
    "a trlx config (with `method` and `model.model_path`)": trlx,
    "a trlx sweep (with `tune_config`)": trlx_sweep,
    "an llm_qlora config (with `base_model`)": llm_qlora,
}


def convert(path: Path, trainer: str | None = None) -> str:
    """Our YAML, with comments on all that it lacks. `trainer` is the one a TRL config is for."""
    *others, last = _KINDS
    kinds = f"convert reads {', '.join(others)} or {last}, as YAML or JSON"
    try:
        raw = read_yaml(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{error}; {kinds}") from None
    for kind, converter in _KINDS.items():
        if converter.recognises(draft := Draft(raw)):
            if trainer and converter is not trl:
                raise InputError(f"--trainer is for TRL's configs, and {path} is {kind}")
            try:
                trl.fill(draft, trainer) if trainer else converter.fill(draft)
            except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
                raise InputError(
                    f"{path}: a value has the wrong type, at or near {draft.latest}: "
                    f"{first_line(error)}"
                ) from None
            return draft.text(kind.partition(" (")[0])
    raise InputError(f"{path} is of no known kind; {kinds}")
