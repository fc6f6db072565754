"""Train a tiny model of every architecture in transformers, and count those that work.

python -m benchmarks.architectures [--multimodal] [--commands] [ARCHITECTURE ...] [key=value ...]

`--multimodal` takes the multimodal architectures that have no causal class. `--commands` also runs
`train`, `export` and `plan` on each.
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.models.modules import is_linear
from ray_rlhf.rollout.padded_batch import caching_of
from tests.agreement import check_commands, check_training
from tests.shrinking import shrunk_model

TRAINS, REFUSED, FAILS, NOT_BUILT = "trains", "is refused", "FAILS", "is not built"


def outcome(architecture, overrides, commands, folder):
    try:
        name = shrunk_model(folder / "base", architecture)
    except Exception as error:
        return NOT_BUILT, first_line(error)
    try:
        policy = check_training(name, folder, *overrides).policy
        if commands:
            check_commands(name, folder / "commands")
    except InputError as error:
        return REFUSED, str(error).replace(name, "it")
    except Exception as error:
        return FAILS, f"{type(error).__name__}: {first_line(error)}"
    with torch.no_grad():
        decoding = "paged" if policy.backbone.layers else caching_of(policy.backbone).name.lower()
    layers = (one for block in policy.branch for one in block.named_modules())
    plain = {name for name, one in layers if is_linear(one) and not name.endswith(".base")}
    return TRAINS, decoding + f"; not adapted: {' '.join(sorted(plain))}" * bool(plain)


def main(arguments):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    overrides = [one for one in arguments if "=" in one]
    named = [one for one in arguments if "=" not in one and not one.startswith("--")]
    every = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if "--multimodal" in arguments:
        every = [
            one for one in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES if one not in every
        ]
    found = defaultdict(list)
    for architecture in named or every:
        with TemporaryDirectory() as folder:
            result, detail = outcome(
                architecture, overrides, "--commands" in arguments, Path(folder)
            )
        found[result].append(architecture)
        print(f"{architecture} {result}: {detail}", flush=True)
    print(f"\nOf {len(named or every)} architectures in transformers {hf.__version__}:")
    for result in TRAINS, REFUSED, FAILS, NOT_BUILT:
        listed = "" if result == TRAINS else " ".join(found[result])
        print(f"{len(found[result]):4} {result}  {listed}")
    return bool(found[FAILS])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
