"""Knowing a model by its files, and refusing an adapter on another base than its own."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ray_rlhf.config import migrations
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.fingerprint import fingerprint, weights_fingerprint
from ray_rlhf.core.storage import SUBFOLDERS, is_uri, local_path, parent
from ray_rlhf.core.waiting import waiting
from ray_rlhf.store.checkpoints import Checkpoints
from ray_rlhf.store.finished import Run, find_run, is_in_run, is_run
from ray_rlhf.store.hub import commit_of, downloaded, is_hub_id
from ray_rlhf.store.record import CONTENT, Record

_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_TOKENIZER = ("token*", "*_tokens*.json", "vocab*", "merges*", "chat_template*", "*.model", "*.spm")
_BESIDE_THE_POINT = ("transformers_version", "peft_version", "base_model_name_or_path")


@waiting("Hashing the weights")
def model_fingerprints(name: str, path: Path) -> Record:
    """Of the weights of a model, an adapter or a run's result, and of the files beside them."""
    if path.is_file():
        return {name: CONTENT + fingerprint([path])}
    found = {name: weights_fingerprint(_files(path, "*.safetensors"))}
    for file in _CONFIGS:
        if configs := [_canonical(config) for config in _files(path, file)]:
            found[f"{name}'s {file}"] = fingerprint(configs)
            if b'"auto_map"' in configs[0]:
                found[f"{name}'s code"] = fingerprint(_files(path, "*.py"))
    if files := _files(path, *_TOKENIZER):
        found[f"{name}'s tokenizer"] = fingerprint(files)
    return {part: CONTENT + digest for part, digest in found.items()}


def file_fingerprint(file: Path) -> str:
    """Of one file of such a folder. It is empty for a file that does not shape the model."""
    if file.suffix == ".safetensors":
        return weights_fingerprint([file])
    counts = any(map(file.match, (*_CONFIGS, *_TOKENIZER, "*.py", "*.jinja*", "*.j2")))
    return fingerprint([file]) if counts else ""


class TrainedOn(NamedTuple):
    """The base that an adapter or a run was trained on."""

    name: str
    revision: str | None
    record: Record  # of that run; it is empty for an adapter from elsewhere

    def differences(self, model: ModelSettings) -> list[str]:
        """Whatever shows that this is another model. A copy of the same one is none."""
        if is_hub_id(self.name) and is_hub_id(model.name):
            short, long = sorted((self.name.lower(), model.name.lower()), key=len)
            if short not in (long, long.partition("/")[2]):  # `gpt2` is `openai-community/gpt2`
                return [f"model.name is {model.name}"]
            commits = {
                commit_of(model.name, source.revision)
                for source in (self, model)
                if source.revision
            }
            return [f"model.revision is {model.revision}"] if len(commits) > 1 else []
        if not (folder := _with_weights(model.name, model.revision)):
            return []
        now, then = model_fingerprints("model.name", folder), self.record
        if not then or is_hub_id(self.name):
            own = _with_weights(self.name, self.revision)
            then = {"model.name": model_fingerprints("", own)[""]} if own else {}
        elif is_hub_id(model.name):
            now = {"model.name": now["model.name"]}
        then = migrations.weights(then, now, {"model.name": folder})
        now.pop("model.name's tokenizer", None)  # a run's result has its own
        return [
            f"{part} has other content" for part in now if then.get(part, now[part]) != now[part]
        ]


def check_base(run: Run) -> None:
    """Refuse a run whose base is not the one that it was trained on."""
    if run.config.model.allow_other_base and run.overrides("model.allow_other_base"):
        return
    if found := base_of_run(run).differences(run.config.model):
        raise InputError(
            f"the run in {run.uri} was trained on {run.stored.model.name}, and now "
            f"{'; '.join(found)}. Restore that model, or give a copy of it as model.name"
        )


def check_result_base(run: Run) -> None:
    """The same, unless the run holds all the weights that its result needs."""
    if run.config.lora and not run.config.rewrites_base:
        check_base(run)


def check_adapters(config: Config, given: ModelSettings) -> None:
    """`given` is the model as the user named it, and `config` has the one that will be loaded."""
    if config.model.allow_other_base:
        return
    others = {
        "lora.init_from": (config.lora and config.lora.init_from, config.lora),
        "algorithm.critic_init": (getattr(config.algorithm, "critic_init", None), config.algorithm),
    }
    if given.adapter and not is_run(
        given.name
    ):  # whose own base may have taken the named one's place
        _check(
            "model.adapter", given.adapter, [*lineage(given.adapter, given.adapter_revision)], given
        )
    if adapter := config.model.adapter:
        own = [*lineage(adapter, config.model.adapter_revision)][:1]
        _check("model.adapter", adapter, own, config.model)
    for dotted, (name, section) in others.items():
        if name:
            revision = getattr(section, f"{dotted.partition('.')[2]}_revision")
            _check(dotted, name, [*lineage(name, revision)], config.model, given)


def base_of_run(run: Run) -> TrainedOn:
    record = Checkpoints(run.path / "checkpoints").record()
    return TrainedOn(run.stored.model.name, run.stored.model.revision, record or {})


def lineage(adapter: str, revision: str | None) -> Iterator[TrainedOn]:
    """The base of an adapter or a run; if that is a run's whole model, its base too, and so on."""
    if not (run := _run_of(adapter)):
        config = adapter_config(adapter, revision)
        if name := config.get("base_model_name_or_path"):
            yield TrainedOn(name, config.get("revision"), {})
        return
    if run.config.rewrites_base or not run.config.lora:
        yield TrainedOn(run.model.name, None, {})
    yield (base := base_of_run(run))
    if _run_of(base.name):
        yield from lineage(base.name, None)


def adapter_config(adapter: str, revision: str | None) -> dict[str, Any]:
    """Empty if the folder or the hub id is no adapter's."""
    file: Path | None = Path(local_path(adapter), "adapter_config.json")
    if is_hub_id(adapter):
        file = downloaded(adapter, "adapter_config.json", revision)
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes())) if file else {}
    return {}


def _check(dotted: str, adapter: str, bases: list[TrainedOn], *models: ModelSettings) -> None:
    found = [base.differences(model) for base in bases for model in models]
    if found and all(found):
        raise InputError(
            f"{dotted}: {adapter} was trained on {bases[0].name}, and now {'; '.join(found[0])}. "
            "Give that model as model.name, or add model.allow_other_base=true"
        )


def _run_of(name: str) -> Run | None:
    """The run that `name` is, or whose result it is."""
    is_result = not is_hub_id(name) and name.partition("?")[0].endswith(
        ("/adapter", "/model", "/base")
    )
    uri = parent(name) if is_result and is_in_run(name) and not is_run(name) else name
    return find_run(uri) if is_run(uri) else None


def _with_weights(name: str, revision: str | None) -> Path | None:
    """The model's folder, if its weights are at hand."""
    folder = Path(local_path(name))
    if is_hub_id(name) and (config := downloaded(name, "config.json", revision)):
        folder = config.parent
    return folder if (is_uri(name) or folder.is_dir()) and _files(folder, "*.safetensors") else None


def _files(path: Path, *patterns: str) -> list[Path]:
    folders = [path, *(path / name for name in SUBFOLDERS)]
    found = {file for folder in folders for pattern in patterns for file in folder.glob(pattern)}
    return sorted(filter(Path.is_file, found))


def _canonical(file: Path) -> bytes:
    """What a JSON file says, however it is laid out. PEFT writes its targets in any order."""
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        return file.read_bytes()
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()
    own = {key: value for key, value in config.items() if key not in _BESIDE_THE_POINT}
    return json.dumps(own, sort_keys=True).encode()
