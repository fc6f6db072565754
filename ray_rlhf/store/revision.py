"""Pinning each input from the hub to one commit, for every worker and for resuming."""

from ray_rlhf.config.loading import load_config, read_raw
from ray_rlhf.config.paths import hub_settings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw
from ray_rlhf.core.redaction import expand
from ray_rlhf.store.bases import adapter_config, lineage
from ray_rlhf.store.hub import commit_of, is_commit, is_hub_id

# The commit that each hub id stands for, by `model org/name` or `dataset org/name`. It is followed
# by `@` and a branch, a tag, or the name of a setting that has a commit of its own.
Commits = dict[str, str]


def stored_commits(stored: Raw) -> Commits:
    """Those that a run's config.yaml holds."""
    commits: Commits = {}
    for dotted, section, key, revision_key in hub_settings(stored):
        if is_commit(commit := section.get(revision_key, "")):
            commits[f"{_key(dotted, section[key])}@{dotted}"] = commit
            commits.setdefault(_key(dotted, section[key]), commit)
        if is_commit(commit := section.get(_base_key(revision_key), "")):
            commits[f"base of {section[key]}"] = commit
    return commits


def with_revisions(config: Config, commits: Commits) -> tuple[Config, list[str]]:
    """The config with a commit for each hub id, and notes on revisions that have no use.

    Unless one is given, it is the one in `commits`, or that of the starting adapter's base, or
    else the latest. It is added to `commits`, so that later trials or stages get the same.
    """
    raw, notes, pinned = read_raw(config), [], False
    # The adapter comes first, as the base's commit may follow from it.
    for dotted, section, key, revision_key in sorted(
        hub_settings(raw), key=lambda setting: setting[0]
    ):
        name, given = expand(section[key]), section.get(revision_key)
        if not is_hub_id(name):
            commit = None
            if given:
                notes.append(f"{dotted} is not on the hub, so its {revision_key} is not used")
        else:
            known = _key(dotted, section[key])
            if dotted == "model.name" and not given and f"{known}@{dotted}" not in commits:
                given = _revision_of_start(section)
            slot = f"{known}@{given or dotted}"
            commit = commits.get(slot) or (None if given else commits.get(known))
            if commit := commit or commit_of(name, given, known.partition(" ")[0]):
                commits.setdefault(slot if given else known, commit)
        values = {revision_key: commit}
        if dotted.startswith("rewards.") or dotted == "algorithm.teacher":
            base_key = _base_key(revision_key)
            values[base_key] = _base_commit(name, commit, section.get(base_key), commits)
        pinned = pinned or any(section.get(own) != value for own, value in values.items())
        section |= values
    return load_config(raw) if pinned else config, notes


def _revision_of_start(model: Raw) -> str | None:
    bases = lineage(model["adapter"], model.get("adapter_revision")) if model.get("adapter") else ()
    return next((base.revision for base in bases if base.name == model["name"]), None)


def _base_commit(
    name: str, revision: str | None, given: str | None, commits: Commits
) -> str | None:
    """An adapter that serves as a reward or a teacher brings its own base."""
    config = adapter_config(name, revision)
    if not is_hub_id(base := config.get("base_model_name_or_path") or ""):
        return None
    if given:
        return commit_of(base, given)
    own = commits.get(f"base of {name}") or config.get("revision") or commits.get(f"model {base}")
    if commit := commit_of(base, own):
        commits[f"base of {name}"] = commit
    return commit


def _key(dotted: str, name: str) -> str:
    return f"{'dataset' if dotted.startswith('data.') else 'model'} {name}"


def _base_key(revision_key: str) -> str:
    return revision_key.replace("revision", "base_revision")
