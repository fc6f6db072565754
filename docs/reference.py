"""Print docs/settings.md: every setting, from its class and the text that follows it there."""

import ast
import inspect
import json
import typing
from itertools import pairwise

from pydantic import BaseModel

from ray_rlhf import (
    AgentCommand,
    Config,
    DataSource,
    Headers,
    McpServer,
    MixedSource,
    SweepSettings,
)
from ray_rlhf.config.algorithms import CustomSettings, OnlineSettings
from ray_rlhf.config.rewards import BaseReward
from ray_rlhf.config.workers import VllmSettings

HEAD = """<!-- Written by `make docs` from the classes in ray_rlhf/config. -->
# Settings

    ray-rlhf train CONFIG [dotted.key=value ...]

`CONFIG` is a YAML file or a recipe's name. Only `model.name`, `data.train`, `algorithm.name` and,
for online algorithms, `rewards` are required. An unknown key is an error that suggests the nearest
name. A run prints what each `auto` became. With `stages`, a config is a
[pipeline](runs.md#pipelines).

Input paths in a file are relative to that file. `output_dir` and paths on the command line are
relative to the working directory. An override's value is YAML, and list items go by index:
`rewards.0.weight=2`, `'lora.targets=[q_proj, v_proj]'`, `lora=null`.

Files and overrides are YAML 1.2: `1e-4` is a number, `010` is ten, and `no` and `12:30` are text.
A setting that is text keeps its spelling, so `model.revision=0123456` and `rollout.stop: [1.10]`
need no quotes. Where any type will do, as under `args`, quote text that looks like a number."""
TOPICS = {"data": "data", "algorithm": "methods", "rewards": "rewards", "tracking": "watching"}
TOPICS |= {"algorithm: custom": "extending", "callbacks": "extending", "sandbox": "rewards"}
TOPICS |= {"env": "agents", "learner": "memory", "cluster": "clusters", "a sweep's file": "sweeps"}


def meanings(kind):
    found = {}
    for owner in reversed(kind.__mro__[: kind.__mro__.index(BaseModel)]):
        for field, text in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = " ".join(text.value.value.split())
    return found


def leaves(annotation):
    arguments = typing.get_args(annotation)
    return [leaf for one in arguments for leaf in leaves(one)] if arguments else [annotation]


def section(title, kind, without=None):
    known, rows = meanings(kind), []
    for name, field in kind.model_fields.items():
        if name not in known or (without and name in without.model_fields):
            continue
        default = "required"
        if not field.is_required():
            value = field.get_default(call_default_factory=True)
            default = "" if isinstance(value, BaseModel) else f"`{json.dumps(value)}`"
        words = [f"`{w}`" for w in leaves(field.annotation) if isinstance(w, str) and w != "auto"]
        choices = f" One of {', '.join(words)}." if words else ""
        rows.append(f"| `{name}` | {default} | {known[name]}{choices} |")
    link = f"See also [{TOPICS[title]}]({TOPICS[title]}.md).\n\n" if title in TOPICS else ""
    table = "| key | default | meaning |\n| --- | --- | --- |\n" + "\n".join(rows)
    return [f"## {title}\n\n{link}{table}"] if rows else []


def page():
    parts = [HEAD, *section("top level", Config)]
    for name, field in Config.model_fields.items():
        classes = filter(inspect.isclass, leaves(field.annotation))
        kinds = [kind for kind in classes if issubclass(kind, BaseModel)]
        if shared := {"algorithm": OnlineSettings, "rewards": BaseReward}.get(name):
            parts += section(name, shared)
            if shared is OnlineSettings:
                parts[-1] += "\n\nThese are for the online algorithms."
            kinds = [CustomSettings if issubclass(one, CustomSettings) else one for one in kinds]
            for kind in dict.fromkeys(kinds):
                tag = kind.model_fields["name" if name == "algorithm" else "type"].default
                parts += section(f"{name}: {tag}", kind, issubclass(kind, shared) and shared)
        elif kinds:
            parts += section(name, kinds[0])
        if name == "model":
            parts += section("model.headers", Headers)
        if name == "rollout":
            parts += section("rollout.vllm", VllmSettings)
        if name == "env":
            parts += section("an MCP server in env.tools", McpServer)
            parts += section("a command in env.agent", AgentCommand)
        if name == "data":
            parts += section("data.train, data.eval", DataSource)
            parts += section("an entry of a list of data sets", MixedSource, DataSource)
    return "\n\n".join(parts + section("a sweep's file", SweepSettings)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
