"""The public Trainer, and the examples that use it."""

import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ray_rlhf
from examples import curriculum, expert_iteration, grpo_by_hand
from ray_rlhf import InputError, Trainer
from ray_rlhf.core.errors import WorkerLost
from ray_rlhf.reporting.live import stored_status
from ray_rlhf.training.learner import Learner
from tests import kit, tiny

INLINE = ["cluster.inline=true", "train.adam_epsilon=1e-4"]
SFT_ROWS = [{"prompt": prompt, "response": " good"} for prompt in kit.PROMPTS]


def adapter(run):
    return load_file(run / "adapter/adapter_model.safetensors")


def assert_same_adapter(run, expected, within=1e-5):
    torch.testing.assert_close(adapter(run), adapter(expected), atol=within, rtol=0)


def take_steps(trainer, steps):
    for _ in range(steps):
        samples = trainer.sample(trainer.batch())
        trainer.learn(samples, trainer.score(samples))


def flat(rows):
    return torch.tensor([value for row in rows for value in row])


@pytest.mark.parametrize("more", [[], ["rollout.top_k=5", "rollout.temperature=0.7"]])
def test_grpo_by_hand_gives_the_adapter_of_train(project, more):
    assert len(Path(grpo_by_hand.__file__).read_text().splitlines()) <= 40
    by_hand = grpo_by_hand.main("tiny.yaml", *INLINE, *more, "output_dir=own")
    kit.assert_same_run(
        by_hand, ray_rlhf.train("tiny.yaml", [*INLINE, *more, "data.eval=null"]), 1e-5
    )


@pytest.mark.parametrize("name", ["ppo", "rloo"])
def test_learn_is_a_step_of_train_and_a_new_trainer_goes_on_from_it(project, name):
    given = [*INLINE, f"algorithm.name={name}", "data.eval=null"]
    for steps, done in (2, 0), (1, 2):
        with Trainer("tiny.yaml", [*given, "output_dir=own"]) as trainer:
            assert trainer.step == done
            take_steps(trainer, steps)
    kit.assert_same_run(trainer.output_dir, ray_rlhf.train("tiny.yaml", given))


def test_rows_by_hand_are_sft_and_an_offline_algorithm_learns_from_rows(project):
    given = [*INLINE, "data.eval=null", "train.steps=2"]
    with Trainer("offline.yaml", [*given, "output_dir=own"]) as trainer:
        trainer.forward_backward(SFT_ROWS[:1])
        trainer.forward_backward(SFT_ROWS[1:])
        trainer.optim_step()
        trainer.learn(SFT_ROWS)
        assert len(trainer.sample(["the film"], n=3)) == 3
    assert_same_adapter(trainer.output_dir, ray_rlhf.train("offline.yaml", given))

    given.append("algorithm.name=dpo")
    with Trainer("offline.yaml", [*given, "output_dir=pairs"]) as trainer:
        trainer.learn(kit.ROWS)
        trainer.learn(kit.ROWS[::-1])
    assert_same_adapter(
        trainer.output_dir, ray_rlhf.train("offline.yaml", [*given, "output_dir=dpo"])
    )


def test_a_model_alone_is_enough_and_gives_an_ordinary_run(project, gpt2):
    settings = {"model": {"name": gpt2, "dtype": "float32"}, "rollout": {"max_new_tokens": 4}}
    with Trainer(settings, INLINE) as trainer:
        rows = [{"prompt": "the film", "level": 1}, {"prompt": "what"}]
        samples, again = (trainer.sample(rows, n=3, max_new_tokens=7) for _ in range(2))
        assert [sample.columns["level"] for sample in samples] == [1] * 3 + [None] * 3
        assert max(len(sample.response_ids) for sample in samples) == 7
        assert [x.response_ids for x in samples] != [x.response_ids for x in again]
        sampled = flat(sample.logprobs for sample in samples)
        kit.assert_close(flat(trainer.logprobs(samples)), sampled)
        trainer.learn(samples, torch.arange(6))
        metrics = trainer.learn(again, [0, 1, None, 0, 1, 2])
        assert metrics["policy/stale_gap"] > 0 and metrics["reward/missing"] == 1
        kit.assert_close(flat(trainer.logprobs(samples, reference=True)), sampled)
        trained = flat(trainer.logprobs(samples))

    run, plain = trainer.output_dir, [kit.sample(x.prompt_ids, x.response_ids) for x in samples]
    assert ray_rlhf.load_config(run / "config.yaml").train.steps == 2
    kit.assert_close(kit.plain_logprobs(tiny.plain(gpt2, run / "adapter"), plain), trained)
    assert (ray_rlhf.export(run, "merged") / "config.json").exists()
    assert len(ray_rlhf.generate(run, "the film")) == 1
    kit.command("report", run)


def test_a_loss_of_ones_own_has_the_gradient_that_peft_gives(project, gpt2):
    def loss(logprobs):
        return -torch.nn.functional.logsigmoid(logprobs[0].sum() - logprobs[1].mean())

    with Trainer("tiny.yaml", INLINE) as trainer:
        take_steps(trainer, 1)
        samples = trainer.sample(["the film"], n=3)
        trainer.forward_backward(samples, loss=loss)
        metrics = trainer.optim_step(learning_rate=0)
    model = tiny.plain(gpt2, trainer.output_dir / "adapter")
    own = [tensor.requires_grad_() for name, tensor in model.named_parameters() if "lora_" in name]
    plain = [kit.plain_logprobs(model, [kit.sample(x.prompt_ids, x.response_ids)]) for x in samples]
    norm = flat(each.flatten() for each in torch.autograd.grad(loss(plain), own)).norm()
    assert metrics["loss"] == pytest.approx(loss(plain).item(), rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


def test_expert_iteration_raises_the_reward_and_eval_agrees(project):
    run = expert_iteration.main("tiny.yaml", "train.steps=8", "train.learning_rate=0.02")
    first, *_, last = lines = kit.json_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(9))
    assert last["eval/reward"] > first["eval/reward"]
    assert ray_rlhf.evaluate(run)["eval/reward"] == pytest.approx(last["eval/reward"])
    assert (run / "best/adapter_config.json").exists() and (run / "report.html").exists()


def test_the_curriculum_turns_from_prompts_that_are_always_passed(project):
    (project / "mine.py").write_text(
        "def vowels(responses, easy):\n"
        "    return [always or len(text) % 2 for text, always in zip(responses, easy)]\n"
    )
    rows = [{"prompt": "what", "easy": True}, {"prompt": "the film", "easy": False}]
    given = [*INLINE, "data.train=null", "data.eval=null", "train.steps=8"]
    run = curriculum.main("tiny.yaml", *given, rows=rows)
    late = [line["prompt"] for line in kit.json_lines(run / "samples.jsonl") if line["step"] > 4]
    assert late.count("the film") > 2 * late.count("what")


def test_bad_input_is_named_and_changes_nothing(project):
    with Trainer("tiny.yaml", [*INLINE, "output_dir=other"]) as other:
        foreign = other.sample(kit.PROMPTS)
    with Trainer("tiny.yaml", [*INLINE, "output_dir=own", "data.eval=null"]) as trainer:
        samples = trainer.sample(trainer.batch())
        scores = trainer.score(samples)
        for call, message in [
            (lambda: trainer.learn(foreign, scores), "from another trainer"),
            (lambda: trainer.score(foreign), "from another trainer"),
            (lambda: trainer.forward_backward(foreign), "from another trainer"),
            (lambda: trainer.learn(samples, scores[1:]), "15 scores for 16 samples"),
            (lambda: trainer.learn(samples, [float("nan")] * 16), r"scores\[0\] is nan"),
            (lambda: trainer.learn(samples, [None] * 16), "no gradient"),
            (lambda: trainer.learn(samples[1:], scores[1:]), "the same number of adjacent"),
            (lambda: trainer.learn([], []), "there are no samples"),
            (lambda: trainer.score(["text"]), "not from `sample`"),
            (lambda: trainer.sample("the film"), "should be a list"),
            (lambda: trainer.sample(["the film", " ", "what"]), "prompts, row 2: the row is empty"),
            (lambda: trainer.logprobs([{"text": None}, *SFT_ROWS]), "row 1: the row is empty"),
            (lambda: trainer.sample(["the film"], n=0), "n should be a whole number"),
            (lambda: trainer.sample(["the film " * 2000]), "prompts, row 1: the prompt is over"),
            (lambda: trainer.forward_backward(samples, [[1.0] * 99] * 16), "has 99 numbers"),
            (
                lambda: trainer.forward_backward(samples, loss=lambda x: torch.ones(())),
                "no gradient",
            ),
            (lambda: trainer.forward_backward(samples, loss=torch.cat), "one number"),
            (lambda: trainer.forward_backward([{"prompt": "what"}]), "rows, row 1"),
            (trainer.optim_step, "there is no gradient"),
            (trainer.evaluate, "holds no data out"),
            (lambda: other.sample(kit.PROMPTS), "the trainer is closed"),
            (other.save, "the trainer is closed"),
        ]:
            with pytest.raises(InputError, match=message):
                call()
        assert trainer.step == 0
        trainer.config.rollout.temperature = 0.1
        trainer.config.rewards.clear()
        trainer.learn(samples, scores)
        take_steps(trainer, 2)
    kit.assert_same_run(
        trainer.output_dir, ray_rlhf.train("tiny.yaml", [*INLINE, "data.eval=null"])
    )


class Faulty(ray_rlhf.Algorithm):
    """Raises in the second of a step's updates, so the first has already moved the weights."""

    def advantages(self, experience):
        self.calls = 0
        return experience.scores - experience.scores.mean()

    def loss(self, outputs, targets):
        self.calls += 1
        if self.calls == 2 and os.environ.pop("FAULT", None):
            raise ValueError("half-way")
        return super().loss(outputs, targets)


def test_no_step_is_lost_to_a_failed_step_a_lost_worker_or_ctrl_c(project, monkeypatch, capsys):
    given = [*INLINE, "data.eval=null", "train.steps=5", "train.checkpoint_every=2"]
    given += ["algorithm.epochs=2"]
    faults, real = [], Learner.learn

    def learn(*arguments):
        while faults:
            faults.pop()()
        return real(*arguments)

    def lose():
        raise WorkerLost("a learner rank died")

    monkeypatch.setattr(Learner, "learn", learn)
    trainer = Trainer("tiny.yaml", [*given, "output_dir=own"], algorithm=Faulty)
    with pytest.raises(KeyboardInterrupt), trainer:
        take_steps(trainer, 1)
        samples = trainer.sample(trainer.batch())
        monkeypatch.setenv("FAULT", "1")
        with pytest.raises(ray_rlhf.RunError, match="half-way"):
            trainer.learn(samples)
        assert trainer.step == 1
        trainer.learn(samples)
        take_steps(trainer, 1)
        faults.append(lose)
        take_steps(trainer, 1)
        faults.append(lambda: signal.raise_signal(signal.SIGINT))
        take_steps(trainer, 9)
    printed = capsys.readouterr().out
    assert "Taking steps 1 to 1 again" in printed and "Taking steps 3 to 3 again" in printed
    expected = ray_rlhf.train("tiny.yaml", given, algorithm=Faulty)
    kit.assert_same_run(trainer.output_dir, expected, 1e-5)


def test_a_schedule_needs_its_length_and_ends_there(project):
    given = [*INLINE, "train.schedule=linear", "data.eval=null"]
    with pytest.raises(InputError, match=r"train\.steps: is needed"):
        Trainer("tiny.yaml", [*given, "data.train=null", "train.steps=auto"])
    with Trainer("tiny.yaml", [*given, "train.steps=1"]) as trainer:
        take_steps(trainer, 1)
        with pytest.raises(InputError, match="schedule ended at step 1"):
            take_steps(trainer, 1)


def test_an_open_trainer_keeps_its_code_and_a_later_one_reads_the_edit(project, monkeypatch):
    def scores(trainer):
        return trainer.score(trainer.sample(["the film"], n=1))

    def lose(*_):
        monkeypatch.setattr(Learner, "learn", real)
        raise WorkerLost("a learner rank died")

    code, real = "def vowels(responses):\n    return [{}] * len(responses)\n", Learner.learn
    (project / "mine.py").write_text(code.format(1))
    monkeypatch.setattr("ray_rlhf.store.locks.DYING_SECONDS", 0)
    with Trainer("tiny.yaml", INLINE) as first:
        with pytest.raises(InputError, match="close the Trainer that is open"):
            Trainer("tiny.yaml", INLINE)
        (project / "mine.py").write_text(code.format(2))
        with Trainer("tiny.yaml", [*INLINE, "output_dir=second"]) as second:
            monkeypatch.setattr(Learner, "learn", lose)
            take_steps(first, 1)
            assert (scores(first), scores(second)) == ([1], [2])


def test_a_sample_tells_of_its_rewards_failure(project):
    def judge(responses):
        return [ray_rlhf.Failed("it refused"), 1.0]

    with Trainer("tiny.yaml", INLINE, rewards=judge) as trainer:
        samples = trainer.sample(["the film"], n=2)
        trainer.score(samples)
        assert "it refused" in samples[0].failure and samples[1].failure is None
        assert trainer.learn(samples, [5, 0])["reward/failed"] == 1


def test_an_error_in_the_users_loop_saves_its_steps_and_is_reported(project):
    with pytest.raises(ValueError, match="mine"), Trainer("tiny.yaml", INLINE) as trainer:
        take_steps(trainer, 1)
        raise ValueError("mine")
    status = stored_status(trainer.output_dir / "report.html")
    assert status.state == "failed" and "mine" in status.cause and adapter(trainer.output_dir)
    with Trainer("tiny.yaml", INLINE) as trainer:
        assert trainer.step == 1
