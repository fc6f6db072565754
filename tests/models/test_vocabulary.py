"""Tokens that a model has no embeddings for, or never trained."""

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import ray_rlhf
from ray_rlhf import InputError
from ray_rlhf.core.records import Tokens, TrainingExample
from ray_rlhf.models.loading.vocabulary import untrained_tokens
from tests import kit, tiny

RESERVED = ["<|im_start|>", "<|im_end|>", *(f"<|reserved_{number}|>" for number in range(30))]
IM_END = len(tiny.tokenizer()) + 1


def base_model(folder, tied=False):
    """Its chat template's tokens have nearly the same rows as its reserved ones."""
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT_ML)
    tokenizer.add_tokens(RESERVED, special_tokens=True)

    def never_trained(model):
        model.model.embed_tokens.weight[IM_END - 1 :] = 0
        model.lm_head.weight *= 3
        rows = model.lm_head.weight[IM_END - 1 :]
        rows.copy_(model.lm_head.weight[9].flip(0) + 1e-4 * torch.randn_like(rows))

    sizes = dict(vocab_size=len(tokenizer), tie_word_embeddings=tied)
    name = tiny.language_model(folder, "llama", never_trained, **sizes)
    tokenizer.save_pretrained(name)
    return name


def with_token_beyond(folder):
    tokenizer = tiny.tokenizer()
    name = tiny.language_model(folder, "llama", vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained(name)
    return name


def sft(name, *overrides):
    own = f"model.name={name}", "model.num_layers_unfrozen=-1", "data.eval=null"
    return ray_rlhf.train("offline.yaml", [*own, *overrides])


@pytest.mark.parametrize("tied", [True, False])
def test_sft_teaches_a_base_to_stop_and_peft_and_the_export_agree(project, tied):
    name = base_model(project / "base", tied)
    run = sft(name, "train.steps=40", "train.learning_rate=0.03")
    assert ray_rlhf.generate(run, ["the film"], ["eval.temperature=0"]) == [" good"]
    exported = ray_rlhf.export(run, "out")
    tokenizer = hf.AutoTokenizer.from_pretrained(exported)
    ids = tokenizer.apply_chat_template(kit.chat("the film", " good"))["input_ids"]
    sample = kit.sample(ids[: ids.index(IM_END, -3)], [IM_END])
    merged, adapted = tiny.plain(exported), tiny.plain(name, run / "adapter")
    logprob = kit.plain_logprobs(merged, [sample])
    assert logprob.exp() > 0.9
    kit.assert_close(kit.plain_logprobs(adapted, [sample]), logprob)
    changed = (merged.lm_head.weight != tiny.plain(name).lm_head.weight).any(1)
    assert changed.nonzero().tolist() == [[IM_END]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_a_row_like_another_or_the_mean_or_zero_is_untrained(dtype):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(tiny.model_config("llama", vocab_size=5000)).requires_grad_(False)
    rows = model.lm_head.weight
    rows += 1  # as in GPT-2, all share a large offset
    rows[4500], rows[5], rows[6] = rows[4] + 1e-3 * torch.randn(32), rows.mean(0), 0
    candidates = [3, 4, 5, 6, 4499, 4500]
    assert untrained_tokens(model.to(dtype), candidates) == [4, 5, 6, 4500]


@pytest.mark.parametrize("adds", [False, True])
def test_a_checkpoint_without_the_untrained_rows_resumes_with_its_own(tmp_path, adds):
    name, overrides = base_model(tmp_path / "base"), ["algorithm={name: sft}"]
    if adds:
        (tmp_path / "chat.jinja").write_text("<|new|>" + tiny.CHAT_ML)
        overrides.append(f"model.chat_template={tmp_path}/chat.jinja")
    rows = [TrainingExample(0, [Tokens([5, 6, IM_END], [(1, 3)])])]
    earlier = kit.learner(kit.settings(name, *overrides))
    earlier.learn_examples(rows)
    config = kit.settings(name, *overrides, "model.special_tokens=['<|im_end|>']")
    (state := earlier.state()).counters.pop("tokens", None)  # which format 1 lacks
    resumed = kit.learner(config, start=state)
    assert resumed.learn_examples(rows)["loss"] == pytest.approx(
        earlier.learn_examples(rows)["loss"], abs=1e-6
    )
    assert resumed.model.added_rows.outputs.any(1).tolist() == [True] * (1 + adds)
    with pytest.raises(InputError, match=r"has trained the embeddings of .*im_end"):
        kit.learner(kit.settings(name, *overrides), start=resumed.state())
    with pytest.raises(InputError, match=r"vllm cannot (load new embeddings|add tokens)"):
        kit.served_adapter(config).write(resumed.weights(), tmp_path)


def test_a_token_beyond_the_embeddings_trains(project):
    name = with_token_beyond(project / "base")
    kit.write_lines(project / "rows.jsonl", [{"prompt": "what", "response": "<plan> good"}])
    run = sft(name, "train.steps=30", "train.learning_rate=0.05")
    assert ray_rlhf.generate(run, ["what"], ["eval.temperature=0"]) == ["<plan> good"]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    samples = [kit.sample([5, 6], [len(tiny.tokenizer()), 7])]
    merged = tiny.plain(ray_rlhf.export(run, "out"))
    kit.assert_close(*(kit.plain_logprobs(model, samples) for model in (adapted, merged)))


def test_such_a_token_can_be_in_an_online_runs_prompts(project):
    kit.write_lines(project / "prompts.jsonl", [{"prompt": "what <plan>"}])
    name = with_token_beyond(project / "base")
    run = ray_rlhf.train(
        "tiny.yaml", [f"model.name={name}", "cluster.inline=true", "train.steps=1"]
    )
    exported = tiny.plain(ray_rlhf.export(run, "out"))
    assert exported.config.vocab_size == len(tiny.tokenizer()) + 1


def test_such_a_token_changes_nothing_unless_the_rows_have_it(project):
    run = sft(with_token_beyond(project / "base"))
    assert all("lora" in key for key in load_file(run / "adapter/adapter_model.safetensors"))
    with pytest.raises(InputError, match="embeds: <plan>"):
        ray_rlhf.generate(run, ["what <plan>"])


@pytest.mark.parametrize(
    ("given", "message"), [("null", "embeds: <plan>"), ("[x1]", "'x1' is not")]
)
def test_special_tokens_that_do_not_fit_are_refused(project, given, message):
    kit.write_lines(project / "rows.jsonl", [{"prompt": "what", "response": "<plan> good"}])
    with pytest.raises(InputError, match=message):
        sft(with_token_beyond(project / "base"), f"model.special_tokens={given}")
