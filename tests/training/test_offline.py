import math
from statistics import pstdev

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from ray_rlhf.core.records import Tokens, TrainingExample
from ray_rlhf.driver.metrics import loss_metrics
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.training.offline_loss import held_out_sums
from tests import kit, tiny

TOP = "model.num_layers_unfrozen=2"
SEQUENCES = [
    Tokens([5, 6, 7, 8, tiny.END], [(3, 5)]),
    Tokens([5, 6, 7, *range(20, 28), tiny.END], [(3, 12)]),
    Tokens([30, tiny.END], [(1, 2)]),
    Tokens([30, 31, tiny.END], [(1, 3)]),
]
CROSSED = [Tokens([5, 6, 7, 31, tiny.END], [(3, 5)]), Tokens([30, 8, tiny.END], [(1, 3)])]
TURNS = Tokens([9, 10, 11, tiny.END, 12, 13, tiny.END, 14], [(2, 4), (5, 7)])
SINGLES = [TrainingExample(n, [one], reward=float(n)) for n, one in enumerate(SEQUENCES)]
PAIRS = [TrainingExample(0, SEQUENCES[:2]), TrainingExample(1, SEQUENCES[2:])]


@pytest.fixture
def learner():
    built = []

    def build(model, method, *overrides):
        built.append(kit.learner(kit.settings(model, *overrides, algorithm={"name": method})))
        return built[-1]

    yield build
    for one in built:
        one.engine.close()


def plain_sum(model, tokens):
    """transformers' own loss, summed over the scored tokens."""
    ids = torch.tensor([tokens.ids])
    labels = torch.full_like(ids, -100)
    for start, end in tokens.spans:
        labels[:, start:end] = ids[:, start:end]
    if model.config.is_encoder_decoder:
        ids, labels = ids[:, :start], labels[:, start:].contiguous()
    return model(input_ids=ids, labels=labels).loss.item() * len(tokens.scored)


def trained(learner):
    return torch.cat([tensor.detach().flatten() for tensor in learner.model.trained()])


def test_the_standard_error_of_a_loss_counts_rows(learner, gpt2):
    examples = [TrainingExample(n, [Tokens([5, 6 + n, 9 + n], [(1, 3)])]) for n in range(6)]
    by_row = [plain_sum(tiny.plain(gpt2), example.sequences[0]) / 2 for example in examples]
    with torch.no_grad():
        sft = learner(gpt2, "sft")
        means, scores = loss_metrics(held_out_sums(sft.algorithm, sft.runner, examples))
    assert scores["loss"] == pytest.approx(by_row, abs=1e-4)
    assert means["loss_stderr"] == pytest.approx(pstdev(map(float, by_row)) / 6**0.5, rel=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "t5"])
def test_sfts_loss_is_that_of_plain_transformers_and_peft(learner, tmp_path, architecture):
    name = tiny.language_model(tmp_path / "base", architecture)
    examples = SINGLES if architecture == "t5" else [*SINGLES, TrainingExample(9, [TURNS])]
    sequences = [example.sequences[0] for example in examples]
    count = sum(len(one.scored) for one in sequences)
    sft = learner(name, "sft", TOP)
    first = sft.learn_examples(examples)["loss"]
    save_result(sft.model, tmp_path / "adapter")
    second = sft.learn_examples(examples)["loss"]
    for found, adapter in ((first, None), (second, tmp_path / "adapter")):
        plain = tiny.plain(name, adapter)
        expected = sum(plain_sum(plain, one) for one in sequences) / count
        assert found == pytest.approx(expected, abs=1e-4)
    assert second < first


@pytest.mark.parametrize(
    "method", ["sft", "reward_model", "ilql", "kto", "dpo", "dpo ipo", "dpo simpo", "dpo orpo"]
)
def test_micro_batches_change_nothing(learner, gpt2, method):
    name, *losses = method.split()
    examples, found = SINGLES if name in ("sft", "ilql", "kto") else PAIRS, []
    for budget in (1, 1000):
        options = f"learner.micro_batch_tokens={budget}", *(f"algorithm.loss={x}" for x in losses)
        one = learner(gpt2, name, TOP, *options)
        found.append([one.learn_examples(examples)[name] for name in ("loss", "grad_norm")])
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_ktos_loss_and_baseline_are_those_of_plain_transformers_and_peft(learner, gpt2, tmp_path):
    kto, rows = learner(gpt2, "kto", "learner.micro_batch_tokens=1"), [SINGLES[0], SINGLES[3]]
    kto.learn_examples([TrainingExample(n + 5, [one], 1.0) for n, one in enumerate(CROSSED)])
    save_result(kto.model, tmp_path)
    base, policy = tiny.plain(gpt2), tiny.plain(gpt2, tmp_path)
    bad, good, *crossed = (
        plain_sum(base, one) - plain_sum(policy, one) for one in (*SEQUENCES[::3], *CROSSED)
    )
    baseline, found = sum(crossed) / 2, kto.learn_examples(rows)
    losses = [1 / (1 + math.exp(0.1 * gap)) for gap in (baseline - bad, good - baseline)]
    assert found["baseline"] == pytest.approx(baseline, abs=1e-4) and baseline > 0.1
    assert found["loss"] == pytest.approx(sum(losses) / 2, abs=1e-5)


def test_dropout_follows_the_seed_and_is_off_in_evaluation(learner, gpt2):
    plain, dropping, again = (learner(gpt2, "sft", f"lora.dropout={p}") for p in (0, 0.5, 0.5))
    for one in (plain, dropping, again):
        one.learn_examples(SINGLES)
    assert torch.equal(trained(dropping), trained(again))
    assert not torch.equal(trained(dropping), trained(plain))
    first, second = (dropping.model(SEQUENCES).logprobs for _ in range(2))
    assert torch.equal(first, second)


def test_a_loaded_adapter_may_go_on_training_itself(learner, gpt2, tmp_path):
    start = tiny.peft_adapter(tmp_path / "start", gpt2)
    given = f"model.adapter={tmp_path / 'start'}", "algorithm.continue_adapter=true"
    sft = learner(gpt2, "sft", TOP, *given)
    expected = plain_sum(start, SEQUENCES[0]) / 2
    assert sft.learn_examples(SINGLES[:1])["loss"] == pytest.approx(expected, abs=1e-4)
    save_result(sft.model, tmp_path / "end")
    before, after = (
        load_file(tmp_path / n / "adapter_model.safetensors") for n in ("start", "end")
    )
    assert {n: t.shape for n, t in after.items()} == {n: t.shape for n, t in before.items()}
    assert all(torch.equal(before[name], after[name]) == (".h.0." in name) for name in before)
    expected = plain_sum(tiny.plain(gpt2, tmp_path / "end"), SEQUENCES[0])
    kit.assert_close(-sft.model(SEQUENCES[:1]).logprobs.sum(), expected)


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_dpo_starts_at_ln_2_and_then_agrees_with_two_plain_models(
    request, learner, tmp_path, model
):
    name, start = request.getfixturevalue(model), None
    if model == "gpt2":
        tiny.peft_adapter(start := tmp_path / "start", name)
    dpo = learner(name, "dpo", TOP, *[f"model.adapter={start}"] * bool(start))
    assert dpo.learn_examples(PAIRS[:1])["loss"] == pytest.approx(math.log(2), abs=1e-6)
    save_result(dpo.model, tmp_path / "end")
    policy, reference = tiny.plain(name, tmp_path / "end"), tiny.plain(name, start)
    gains = torch.tensor([plain_sum(reference, one) - plain_sum(policy, one) for one in SEQUENCES])
    expected = -(0.1 * (gains[::2] - gains[1::2])).sigmoid().log().mean()
    assert dpo.learn_examples(PAIRS)["loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_dpo_runs_the_reference_once_for_a_row_and_shares_its_trunk(learner, gpt2):
    dpo, calls = learner(gpt2, "dpo", TOP), []
    for index in (0, 2):
        layer = dpo.model.model.transformer.h[index].mlp
        layer.register_forward_hook(lambda *_, index=index: calls.append(index))
    dpo.learn_examples(PAIRS)
    dpo.learn_examples(PAIRS)
    assert calls == [0, 2, 2, 0, 2]


@pytest.mark.parametrize("pad", [None, tiny.END, tiny.PAD])
def test_a_reward_model_is_read_at_its_last_real_token(learner, tmp_path, pad):
    name = tiny.language_model(tmp_path / "base", "llama", pad_token_id=pad)
    model = learner(name, "reward_model", "model.num_layers_unfrozen=0").model
    kit.disturb(model)
    sequences = [*SEQUENCES, Tokens(TURNS.ids[:-1], []), TURNS]
    plain = hf.AutoModel.from_pretrained(name)
    states = torch.cat([plain(torch.tensor([one.ids]))[0][:, -1] for one in sequences])
    kit.assert_close(model(sequences), model.model.score(states)[:, 0])


def test_ilqls_targets_follow_by_polyak_averaging(learner, gpt2):
    ilql = learner(gpt2, "ilql", "algorithm.polyak=0.25", "algorithm.polyak_every=2")
    learned, target = (
        heads[0].last.weight for heads in (ilql.model.q_heads.q, ilql.model.q_heads.targets)
    )
    ilql.learn_examples(SINGLES)
    assert learned.any() and not target.any()
    ilql.learn_examples(SINGLES)
    kit.assert_close(target, 0.25 * learned, within=1e-7)


def test_ilql_decodes_by_the_q_values_that_it_trains(learner, gpt2):
    heads = learner(gpt2, "ilql").model.q_heads
    for tensor in heads.parameters():
        tensor.data.normal_(std=0.1, generator=torch.Generator().manual_seed(tensor.numel()))
    hidden, tokens = torch.linspace(-1, 1, 96).sin().view(3, 32), torch.tensor([4, 0, 300])
    values = heads(hidden, tokens)
    kit.assert_close(heads.advantages(hidden)[range(3), tokens], values.target - values.value)
