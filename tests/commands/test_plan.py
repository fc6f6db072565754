import json
import re
import shutil

import pytest
import transformers as hf

from tests import kit, tiny
from tests.stored_quantized import declare


def test_a_plan_needs_no_weights_and_writes_nothing(project, gpt2):
    shutil.copytree(gpt2, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    judge = tiny.classifier(project / "judge", tiny.tokenizer(), num_labels=1)
    auto = (
        "rollout.max_staleness=1",
        f"rewards.1={{type: model, name: {judge}}}",
    )
    printed = kit.command("plan", "tiny.yaml", "model.name=bare", *auto, "--gpus=4").stdout
    # Rank 16 on two blocks, whose four layers have 16 widths of 32 among their sides.
    assert f"{2 * 16 * 16 * 32:,} of" in printed and not (project / "runs").exists()
    assert re.findall(r"(\w+-\d) +this machine +(\d) +([\d.]+)", printed) == [
        ("learner-0", "0", "1"),
        ("learner-1", "1", "1"),
        ("rollout-0", "2", "0.6"),
        ("rollout-1", "3", "0.6"),
        ("scorer-0", "2", "0.4"),
    ]


def test_the_memory_counts_the_weights_and_what_zero_divides(project):
    sizes = dict(hidden_size=2048, num_hidden_layers=20)  # a billion parameters
    tiny.model_config("gpt2", **sizes).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")

    def learner_gib(*overrides):
        own = "model.name=large", "model.num_layers_unfrozen=-1", "learner.workers=4", *overrides
        printed = kit.command("plan", "offline.yaml", *own, "--gpus=4").stdout
        return float(re.search(r"learner-0 .* ([\d.]+) *\n", printed)[1])

    assert 4.25 < learner_gib() < 5  # 4 bytes each are 3.75 GiB, and the libraries take 0.5
    assert 1 < learner_gib("model.quantization=nf4") < learner_gib("model.quantization=int8") < 2.5
    whole = [learner_gib("lora=null", f"learner.zero_stage={stage}") for stage in range(4)]
    assert whole == sorted(set(whole), reverse=True) and 19 < whole[0] < 20

    own = "model.name=large", "model.num_layers_unfrozen=-1", "--gpus=1"
    advice = kit.command("plan", "offline.yaml", *own, "--memory=2").stdout.partition("not fit")[2]
    assert "add model.quantization=nf4" in advice and "double" not in advice
    assert "not fit" not in kit.command("plan", "offline.yaml", *own, "--memory=8").stdout


def planned(*arguments):
    return json.loads(kit.command("plan", "tiny.yaml", *arguments, "--json").stdout)


def test_eight_gpus_all_learn_and_sample_by_default(project):
    found = planned("--gpus=8")
    on_gpus = [(one["role"], one["gpu"], one["gpu_share"]) for one in found["workers"]][:-1]
    assert on_gpus == [("learner", gpu, 1) for gpu in range(8)]
    assert found["auto"]["rollout.workers"] == 0 and found["workers"][-1]["role"] == "scorer"


def test_a_plan_for_several_nodes(project):
    found = planned("rollout.workers=2", "--gpus=2", "--nodes=2")
    assert found["fits"] is None and found["auto"]["learner.workers"] == 2
    assert [(one["role"], one["node"], one["gpu"]) for one in found["workers"]][:4] == [
        ("learner", "node 0", 0),
        ("learner", "node 0", 1),
        ("rollout", "node 1", 0),
        ("rollout", "node 1", 1),
    ]
    assert "needs --gpus" in kit.command("plan", "tiny.yaml", "--nodes=2", status=2).stderr


@pytest.mark.parametrize(
    ("width", "depth", "gpus", "memory", "given"),
    [
        (4096, 32, 1, 24, ["rollout.workers=1"]),
        (4096, 32, 1, 8, ["rollout.chunk_size=256", "learner.micro_batch_tokens=8192"]),
        kit.long(5120, 64, 2, 40, ["rollout.workers=4"]),
        kit.long(
            8192, 80, 8, 80, ["learner.workers=4", "rollout.workers=4", "learner.zero_stage=3"]
        ),
        (8192, 80, 1, 48, ["learner.zero_stage=3"]),
    ],
)
def test_the_advice_fits_when_it_is_followed(project, width, depth, gpus, memory, given):
    sizes = dict(hidden_size=width, intermediate_size=7 * width // 2, num_hidden_layers=depth)
    hf.LlamaConfig(**sizes, num_key_value_heads=8, eos_token_id=tiny.END).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    given = ["model={name: large}", *given, f"--gpus={gpus}", f"--memory={memory}"]
    before = planned(*given)
    assert not before["fits"] and before["advice"]
    after = planned(*given, *before["advice"])
    assert after["fits"] and max(one["memory_gb"] for one in after["workers"]) <= memory


def test_too_few_gpus_are_refused(project):
    refusal = kit.command("plan", "tiny.yaml", "learner.workers=2", "--gpus=1", status=2).stderr
    assert "learner 2 × 1), but this machine has 1 GPUs" in refusal


def only_a_config(layers=8, **quantization):
    """It has the widths of Llama 2's 7B."""
    hf.LlamaConfig(num_hidden_layers=layers).save_pretrained("bare")
    if quantization:
        declare("bare", **quantization)
    return "model={name: bare}"


def test_a_checkpoint_that_is_stored_quantised_counts_as_it_will_be_held(project):
    def plan(*given, **stored):
        short = "data.eval=null", "data.max_prompt_tokens=8"
        return planned(only_a_config(**stored), *short, *given, "--gpus=1")

    plain, nf4 = plan(), plan("model.quantization=nf4")
    stored = plan(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert stored["peak_gb"] == nf4["peak_gb"] < 0.6 * plain["peak_gb"]
    assert plan(quant_method="fp8")["peak_gb"] == plain["peak_gb"]
    given = only_a_config(load_in_8bit=True), "--gpus=1", "--memory=1"
    printed = kit.command("plan", "tiny.yaml", *given).stdout
    assert "stored in int8" in printed and "not fit" in printed and "quantization=" not in printed


@pytest.mark.parametrize("config", ["tiny.yaml", "offline.yaml"])
def test_short_rows_no_rows_and_no_tokenizer_are_planned_from_the_limits(project, config):
    def plan(*given):
        own = "data.eval=null", "data.max_prompt_tokens=1500", "rollout.max_new_tokens=300"
        own += "data.max_response_tokens=300", "model={name: bare}", "--gpus=1"
        printed = " ".join(kit.command("plan", config, *own, *given).stdout.split())
        assert "prompts of 1500 tokens (data.max_prompt_tokens), and responses of 300" in printed
        return float(re.search(r"The most is ([\d.]+),", printed)[1]), printed

    only_a_config()
    bare, printed = plan()
    assert "bare has no tokenizer files" in printed
    assert "tokenizer" in kit.command("train", config, "model.name=bare", status=2).stderr
    tiny.tokenizer().save_pretrained("bare")
    short, printed = plan()
    assert plan("data.train=null")[0] == short == bare
    assert float(re.search(r"rows are shorter.* the most is ([\d.]+)", printed)[1]) < short
    kit.write_lines(
        project / "long.jsonl",
        [{"prompt": f"{n:02}"[::-1] + "#" * 1498, "response": "#" * 299} for n in range(16)],
    )
    real, printed = plan("data.train=long.jsonl")
    assert real == pytest.approx(short, rel=0.02) and "shorter" not in printed


def test_without_limits_the_lengths_are_the_rows_or_usual_ones(project):
    assert planned("data.train=null", "data.eval=null", only_a_config())["lengths"] == {
        "prompt": 1024,
        "response": 6,
    }
    assert "(the longest in the rows;" in " ".join(kit.command("plan", "tiny.yaml").stdout.split())


def test_a_gpus_name_gives_its_memory_and_dtypes(project):
    t4, h100 = (planned(only_a_config(40), f"--gpu-type={name}") for name in ("Tesla T4", "h100"))
    assert (t4["auto"]["model.dtype"], t4["fits"]) == ("float16", False)
    assert (h100["auto"]["model.dtype"], h100["fits"]) == ("bfloat16", True)
    assert "A100-80GB" in kit.command("plan", "tiny.yaml", "--gpu-type=K80", status=2).stderr
