"""Trials of episodes: `python benchmarks/episodes.py templates|sleep|kill|trl [FOLDER]`.

`templates` needs `trl` installed. `sleep` and `kill` write into FOLDER. For `trl`, FOLDER is a run
of the agent_calculator recipe.
"""

import argparse
import copy
import json
import re
import sys
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median

import transformers as hf
import yaml
from chat_templates import MARKUP, SCHEMA, conversations, plain_rendering
from running import metrics, ray_rlhf
from tiny_runs import gaps, prepare, start, step_reached
from versus_trl import theirs

from ray_rlhf import InputError, load_config
from ray_rlhf.config.loading import RECIPES
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.envs.replies import result_message
from ray_rlhf.text import chat
from tests.cluster.rig import until

GAME = """
import random, time

class Game:
    def __init__(self, longest=0.0):
        self.longest = longest

    def reset(self):
        self.turn, self.slept = 0, 0.0
        return f" number {random.randrange(1000)}"

    def step(self, text):
        pause = random.SystemRandom().uniform(0, self.longest)
        time.sleep(pause)
        self.turn, self.slept = self.turn + 1, self.slept + pause
        return f"turn {self.turn}, {len(text)}", sum(map(text.count, "aeiou")), self.turn == 3
"""
SLOWEST = """
def slowest(environments, log_metric):
    log_metric("seconds", max(one.slept for one in environments))
    return [0.0] * len(environments)
"""


def templates(_):
    """An observation must be the end of the template's own rendering, from the turn's end token."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    base, found = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2"), defaultdict(list)
    config = load_config("demo", ["env.tools=python"])
    for path in sorted(folder.glob("*.jinja")):
        if re.match("idefics|llava|smolvlm", path.name):  # these take only lists of parts
            continue
        tokenizer = copy.deepcopy(base)
        tokenizer.chat_template, tokenizer.model_max_length = path.read_text("utf-8"), sys.maxsize
        texts = {case: plain_rendering(tokenizer, case) or "" for case in conversations(None)}
        tokenizer.add_tokens(sorted({*re.findall(MARKUP, " ".join(texts.values()))}), True)
        found["text", observed(config, tokenizer, [])].append(path.stem)
        tools = [{"type": "function", "function": SCHEMA}]
        shown = "Tides." in texts["tool result"]
        found["tools", observed(config, tokenizer, tools) if shown else "no tools"].append(
            path.stem
        )
    for (kind, outcome), names in sorted(found.items()):
        print(f"{kind}: {len(names)} {outcome}", *names * (outcome not in ("right", "no tools")))


def observed(config, tokenizer, tools):
    asked, turn, *_ = conversations({"port": "Oban"})["tool result" if tools else "plain"]
    reply = (
        result_message("tide_times", "RESULT", 1)
        if tools
        else {"role": "user", "content": "RESULT"}
    )
    arguments = {"tools": tools} if tools else {}
    try:
        # A real model's generation config lists the tokens that end a turn with a call.
        ends = {"<|call|>", "<|observation|>", "<|eom_id|>", "<|tool_response>"}
        ends = {tokenizer.get_vocab().get(one) for one in ends} | {chat.markup(tokenizer).end_token}
        codec = EpisodeCodec(config.env, config.data, tokenizer, ends - {None})
        codec.check(tools)
        whole = codec.template.render([asked, turn, reply], **arguments, add_generation_prompt=True)
        text = tokenizer.decode(codec.observation([asked], -1, [reply], arguments))
    except InputError as error:
        return f"refused ({str(error)[:24]})"
    _, said, between = whole.removesuffix(text).rpartition("Oban" if tools else "ANSWER one")
    skipped = said and any(tokenizer.decode(one) in between for one in ends - {None})
    return "right" if whole.endswith(text) and "RESULT" in text and not skipped else "WRONG"


def tiny_game(out):
    config = prepare(out)
    (out / "game.py").write_text(GAME + SLOWEST)
    return config, [f"env.path={out}/game.py:Game", "algorithm={name: grpo}", "train.batch_size=64"]


def sleep(out):
    """The sampling time of 64 episodes of three turns. A tiny model hides no delay."""
    config, settings = tiny_game(out)
    settings += ["rollout.chunk_size=64", "learner.micro_batch_tokens=2048", "data.eval=null"]
    settings += [f"rewards.0.path={out}/game.py:slowest", "train.steps=6"]
    steps = {}
    for longest in (0, 2):
        run = out / f"sleep-{longest}"
        ray_rlhf("train", config, *settings, f"env.args.longest={longest}", f"output_dir={run}")
        steps[longest] = metrics(run)[1:]
    alone = median(line["time/rollout"] for line in steps[0])
    for line in steps[2]:
        slowest, seconds = line["reward/slowest/seconds"], line["time/rollout"]
        ratio = seconds / (slowest + alone)
        print(f"{seconds:.2f} s = {ratio:.2f} × (slowest {slowest:.2f} s + no sleep {alone:.2f} s)")


def kill(out):
    """On Ray with two ranks. Each call takes a random time, so batches never form alike."""
    config, settings = tiny_game(out)
    settings += ["env.args.longest=0.05", "rollout.chunk_size=16", "learner.workers=2"]
    settings += ["train.steps=20", "train.checkpoint_every=3", "train.log_samples=64"]
    unbroken, run = out / "unbroken", out / "killed"
    assert not start(config, unbroken, *settings).wait()
    driver = start(config, run, *settings)
    until(lambda: step_reached(run) >= 8, seconds=600)
    driver.kill()
    assert not start(config, run, *settings).wait()
    ours, wanted = (
        [json.loads(line)["response_ids"] for line in (one / "samples.jsonl").open()]
        for one in (run, unbroken)
    )
    same = Counter(one == other for one, other in zip(ours, wanted, strict=True))
    print(f"{same[True]} of {len(ours)} samples are the same")
    print(
        "the largest gap in the adapter, and in grad_norm: {:.1e}, {:.1e}".format(
            *gaps(run, unbroken)
        )
    )


def trl(run):
    """The recipe's GRPO stage, from its warm start merged into the weights."""
    ray_rlhf("export", run / "sft", run / "warm")
    settings = yaml.safe_load((RECIPES / "agent_calculator.yaml").read_text())
    stage = settings.pop("stages")["grpo"]
    stage["rollout"] |= settings["rollout"]
    settings |= stage | {"model": {"name": str(run / "warm"), "dtype": "float32"}}
    settings["data"] = {"train": str(RECIPES / stage["data"]["train"])}
    settings["env"]["tools"] = [str(RECIPES / one) for one in settings["env"]["tools"]]
    (config := run / "versus.yaml").write_text(yaml.safe_dump(settings))
    given = [config, "train.steps=3", "train.resume=false"]
    ray_rlhf("train", *given, f"output_dir={run / 'versus'}")
    sides = {
        "ours": (metrics(run / "versus"), "reward/mean", "episode/tool_calls"),
        "TRL": (list(theirs(given)), "reward", "tools/call_frequency"),
    }
    for name, (steps, reward, calls) in sides.items():
        seconds = [round(line["time/step"], 1) for line in steps]
        means = [round(fmean(line[key] for line in steps), 2) for key in (reward, calls)]
        print(f"{name}: {seconds} s, the mean without the first {fmean(seconds[1:]):.1f};", end=" ")
        print(f"reward and calls {means}")


if __name__ == "__main__":
    trials = {one.__name__: one for one in (templates, sleep, kill, trl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/episodes"))
    given = parser.parse_args()
    trials[given.trial](given.folder.resolve())
