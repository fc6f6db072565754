"""A client of the export gets the prompt that the run trained on, in Jinja and in Ollama."""

import ast
import json
import random
import re
from pathlib import Path

import pytest
import transformers as hf

import ray_rlhf
from ray_rlhf.core import notices
from ray_rlhf.data.items import with_system_prompt
from ray_rlhf.exporting.modelfile import write_modelfile
from ray_rlhf.exporting.template_defaults import write_defaults
from ray_rlhf.store.model_files import read_json
from tests import kit, tiny

PIECES = [*"\"'\\\n\r\t {}%#\0\xa0\u2028\u00e9\u4e09\U0001f600", '"""', "{{ 7 * 7 }}", "{% raw %}"]
PIECES += ["-%}", "\\n", "\\u0041", "\nFROM x\n", "a word"]
SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = [kit.chat("a"), kit.chat(*"abcde")]
CONVERSATIONS += [[SYSTEM, *turns] for turns in CONVERSATIONS]
GREETED = [[*start, *kit.chat("a", "b", first="assistant")] for start in ([], [SYSTEM])]
OWN_DEFAULT = "{{ '<system>Help.' if messages[0].role != 'system' }}" + tiny.CHAT_ML
IN_FIRST_TURN = (
    "{% set system = messages[0].content + ': ' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}"
    "({{ m.role }} {{ system if loop.first }}{{ m.content }}){% endfor %}(assistant "
)


def settings(**data):
    return kit.settings(data=data)


def ollama_prompt(folder, turns):
    """Runs the Modelfile's template. It knows only the few Go actions that ours have."""
    text = (folder / "Modelfile").read_text()
    assert all(char.isascii() and (char.isprintable() or char == "\n") for char in text)
    template = text.partition('TEMPLATE """')[2].partition('"""')[0]
    action = r'\s*\{\{-? ((?:"(?:[^"\\]|\\.)*"|[^"}])+) \}\}'
    assert not re.sub(action, "", template)
    program, depth = [], 0
    for code in re.findall(action, template):
        if not code.startswith('"'):
            code = re.sub(r"\B[.$]", "", code).replace(":=", "=").replace("else if", "elif")
            code = re.sub(r"\b(eq|ne) (\w+)", lambda m: f"{m[2]} {'!='[m[1] == 'eq']}=", code)
        depth -= code == "end" or code.startswith("elif")
        if opens := code.startswith(("if", "elif", "range")):
            code = code.replace("range", "for Role, Content in") + ":"
        elif code.startswith('"') or code in ("System", "Content"):
            code = f"out.append({code})"
        program.append(" " * (depth + (code == "end")) + ("pass" if code == "end" else code))
        depth += opens
    names = {"out": [], "Messages": [(turn["role"], turn["content"]) for turn in turns]}
    names["System"] = "".join(turn["content"] for turn in turns if turn["role"] == "system")
    exec(compile(ast.parse("\n".join(program)), "Modelfile", "exec"), names)
    return "".join(names["out"])


def rendered(tokenizer, turns, **options):
    return tokenizer.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True, **options
    )


def exported(tokenizer, config, folder):
    tokenizer.save_pretrained(folder)
    write_defaults(tokenizer, config.data, folder)
    write_modelfile(config, tokenizer, [tiny.END], folder)
    return hf.AutoTokenizer.from_pretrained(folder)


def test_the_export_has_the_runs_prompt_and_answer_without_being_told_the_system_prompt(project):
    Path("chat.jinja").write_text(tiny.CHAT_ML)
    overrides = ["model.chat_template=chat.jinja", "data.system_prompt=Say 'good'."]
    run = ray_rlhf.train("offline.yaml", [*overrides, "rollout.top_p=0.5", "rollout.stop=[zz]"])
    out, turns = ray_rlhf.export(run, "out"), kit.chat("the sea")
    tokenizer = hf.AutoTokenizer.from_pretrained(out)
    prompt = "<|im_start|>system\nSay 'good'.<|im_end|>\n<|im_start|>user\nthe sea<|im_end|>\n"
    prompt += "<|im_start|>assistant\n"
    assert rendered(tokenizer, turns) == ollama_prompt(out, turns) == prompt
    inputs = tokenizer(prompt, return_tensors="pt")
    answer = tiny.plain(out).generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    ours = ray_rlhf.generate(run, "the sea", ["eval.temperature=0"])
    assert [tokenizer.decode(answer, skip_special_tokens=True)] == ours
    assert re.findall("^PARAMETER (.*)", (out / "Modelfile").read_text(), re.MULTILINE) == [
        *("temperature 1.0", "top_k 0", "top_p 0.5", "min_p 0.0", "repeat_penalty 1.0"),
        *('stop """<end>"""', 'stop """<|im_end|>"""', 'stop """zz"""'),
    ]


@pytest.mark.parametrize("template", [tiny.CHAT, OWN_DEFAULT, IN_FIRST_TURN, " \n" + tiny.CHAT_ML])
def test_any_system_prompt_stays_text_and_gives_way_to_the_clients_own(tmp_path, template):
    tokenizer, rng = tiny.tokenizer(chat_template=template), random.Random(0)
    for system in [None, *("x".join(rng.choices(PIECES, k=12)) for _ in range(3)), "".join(PIECES)]:
        config = settings()
        config.data.system_prompt = system
        loaded = exported(tokenizer, config, tmp_path)
        for turns in CONVERSATIONS + (GREETED if template != IN_FIRST_TURN else []):
            expected = rendered(tokenizer, with_system_prompt(system, turns))
            assert rendered(loaded, turns) == ollama_prompt(tmp_path, turns) == expected
    assert not notices.take()


def test_template_arguments_become_defaults(tmp_path):
    template = "{{ thinks }} {{ style | tojson }}" + tiny.CHAT
    arguments = {"thinks": False, "style": {"tone": ["\U0001f600", None, 1.5]}}
    tokenizer, turns = tiny.tokenizer(chat_template=template), kit.chat("a")
    loaded = exported(tokenizer, settings(chat_template_kwargs=arguments), tmp_path)
    expected = rendered(tokenizer, turns, **arguments)
    assert rendered(loaded, turns) == ollama_prompt(tmp_path, turns) == expected
    assert rendered(loaded, turns, thinks=True).startswith("True")


def test_a_processors_template_and_each_named_one_get_the_system_prompt(tmp_path):
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text }};{% endfor %}{% endfor %}"
    named = [{"name": name, "template": tiny.CHAT} for name in ("default", "tool_use")]
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": parts}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    write_defaults(tokenizer := tiny.tokenizer(), settings(system_prompt="Hush").data, tmp_path)
    own = read_json(tmp_path / "chat_template.json")["chat_template"]
    assert rendered(tokenizer, kit.chat([{"text": "a"}]), chat_template=own) == "Hush;a;"
    for entry in read_json(tmp_path / "tokenizer_config.json")["chat_template"]:
        assert "[system]Hush" in rendered(tokenizer, kit.chat("a"), chat_template=entry["template"])


@pytest.mark.parametrize("ollama_adds", [False, True])
def test_a_prompt_gets_one_bos_token(tmp_path, ollama_adds):
    (tmp_path / "tokenizer.json").touch()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": ollama_adds}))
    for template in (tiny.CHAT, None):
        tokenizer = tiny.tokenizer("<start> $A", chat_template=template)
        write_modelfile(settings(), tokenizer, [tiny.END], tmp_path)
        assert ("<start>" in (tmp_path / "Modelfile").read_text()) != ollama_adds


def test_what_a_modelfile_cannot_hold_is_said(tmp_path):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}"
    config = kit.settings(rollout={"stop": ['"""\nFROM x', "\n\n"]})
    exported(tiny.tokenizer(chat_template=numbered), config, tmp_path)
    first, second = notices.take()
    assert "only for a conversation's first turn" in first and "cannot hold the stop" in second
    text = (tmp_path / "Modelfile").read_text()
    assert "FROM x" not in text and 'stop """\n\n"""' in text

    twice = "{{ messages[0].content * 2 }}"
    exported(tiny.tokenizer(chat_template=twice), config, tmp_path / "other")
    assert "no Modelfile" in notices.take()[0] and not (tmp_path / "other/Modelfile").exists()
