"""The Modelfile with which Ollama imports an export, and then prompts it as the run did."""

from pathlib import Path

import transformers as hf

from ray_rlhf.config.settings import Config
from ray_rlhf.core import notices
from ray_rlhf.exporting.turn_layout import ASSISTANT, END, START, SYSTEM, USER, turn_layout
from ray_rlhf.store.model_files import read_json
from ray_rlhf.text.template import ChatTemplate

MODELFILE = "Modelfile"
_QUOTES = '"""'


def write_modelfile(
    config: Config, tokenizer: hf.PreTrainedTokenizerBase, end_tokens: list[int], folder: Path
) -> None:
    """`folder` already has the tokenizer's files."""
    template = _template(config, tokenizer, _added_by_ollama(tokenizer, folder))
    if template is None:
        notices.post("There is no Modelfile, as Ollama cannot imitate this chat template")
        return
    rollout = config.rollout
    # Ollama's own defaults cut off the distribution, and penalise repeated tokens.
    sampling = {
        "temperature": rollout.temperature,
        "top_k": rollout.top_k or 0,
        "top_p": rollout.top_p or 1.0,
        "min_p": 0.0,
        "repeat_penalty": 1.0,
    }
    lines = ["FROM .", f"TEMPLATE {_QUOTES}{template}{_QUOTES}"]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
    ends = [tokenizer.decode([token]) for token in end_tokens]
    for stop in filter(None, dict.fromkeys([*ends, *rollout.stop])):
        # A Modelfile has no escapes, and its parser drops what cannot be printed.
        if _QUOTES not in stop and all(char.isprintable() or char in "\t\r\n" for char in stop):
            lines.append(f"PARAMETER stop {_QUOTES}{stop}{_QUOTES}")
        else:
            notices.post(f"A Modelfile cannot hold the stop string {stop!r}; send it in requests")
    (folder / MODELFILE).write_bytes("".join(f"{line}\n" for line in lines).encode())


def _added_by_ollama(tokenizer: hf.PreTrainedTokenizerBase, folder: Path) -> str:
    """The BOS token, if Ollama puts it before every prompt."""
    is_sentencepiece = not (folder / "tokenizer.json").exists()
    adds = read_json(folder / "tokenizer_config.json").get("add_bos_token", is_sentencepiece)
    return (tokenizer.bos_token or "") if adds else ""


def _template(config: Config, tokenizer: hf.PreTrainedTokenizerBase, added: str) -> str | None:
    """In Go's template language. The system prompt is in it, since SYSTEM has no escapes."""
    if not tokenizer.chat_template:
        has_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        return _text(tokenizer.bos_token if has_bos and not added else "") + "{{ .Prompt }}"
    layout = turn_layout(ChatTemplate(tokenizer, config.data), config.data.system_prompt)
    if layout is None:
        return None
    if not layout.is_exact:
        notices.post("The Modelfile matches the chat template only for a conversation's first turn")

    def between(previous: str, role: str) -> str:
        text = layout.between[previous, role]
        return _text(text.removeprefix(added) if previous == START else text)

    def turn(role: str) -> list[str]:
        openings = [
            f'  {{{{- if eq $previous "{previous}" }}}}{between(previous, role)}{{{{ end }}}}'
            for previous in (START, SYSTEM, USER, ASSISTANT)
        ]
        return [*openings, f'  {{{{- .Content }}}}{{{{ $previous = "{role}" }}}}']

    lines = [
        '{{- $previous := "start" }}',
        "{{- if .System }}" + between(START, SYSTEM) + "{{ .System }}",
        '  {{- $previous = "system" }}',
        "{{- end }}",
        "{{- range .Messages }}",
        '{{- if eq .Role "assistant" }}',
        *turn(ASSISTANT),
        '{{- else if ne .Role "system" }}',
        *turn(USER),
        "{{- end }}",
        "{{- end }}",
        '{{- if eq $previous "user" }}' + between(USER, END) + "{{ end }}",
    ]
    return "\n".join(lines)


def _text(text: str) -> str:
    """An action that prints a Go string. It is printable ASCII, and never has three quotes."""

    def escaped(char: str) -> str:
        if char.isascii():
            return '\\"' if char == '"' else char.encode("unicode_escape").decode()
        return f"\\u{ord(char):04x}" if ord(char) < 0x10000 else f"\\U{ord(char):08x}"

    return '{{ "' + "".join(map(escaped, text)) + '" }}' if text else ""
