"""The programs in a model card, which load the export and use it once."""

from ray_rlhf.core.errors import InputError
from ray_rlhf.models.loading.base import Base, kind_of
from ray_rlhf.models.loading.classes import config_and_class
from ray_rlhf.store.finished import Run
from ray_rlhf.store.hub import is_hub_id
from ray_rlhf.text.processor import load_processor


def usage_example(run: Run, base: Base, location: str, adapter_of: str | None) -> str:
    """`location` is where the export is. For an adapter, `adapter_of` is where its base is."""
    lines = [*_loading(run, base, location, adapter_of), ""]
    if base.tokenizer.chat_template:
        turns = '{"role": "user", "content": "Your prompt"}'
        options = 'return_dict=True, return_tensors="pt"'
        if run.config.classifies:
            turns += ', {"role": "assistant", "content": "A response"}'
        else:
            options = f"add_generation_prompt=True, {options}"
        lines += [
            f"messages = [{turns}]",
            f"inputs = tokenizer.apply_chat_template(\n    messages, {options}\n).to(model.device)",
        ]
    else:
        text = "Your prompt, and a response" if run.config.classifies else "Your prompt"
        lines.append(f'inputs = tokenizer("{text}", return_tensors="pt").to(model.device)')
    if run.config.classifies:
        return "\n".join([*lines, "print(model(**inputs).logits.item())"])
    return "\n".join([*lines, *_generating(run, base, adapter_of)])


def image_example(run: Run, base: Base, location: str, adapter_of: str | None) -> str | None:
    """It goes on from `usage_example`. None if the model takes only text."""
    if run.config.classifies or not base.tokenizer.chat_template:
        return None
    try:
        load_processor(run.model)
    except InputError:
        return None
    arguments = repr(location)
    if run.model.trust_remote_code:
        arguments += ", trust_remote_code=True"
    lines = [
        f"processor = transformers.AutoProcessor.from_pretrained({arguments})",
        "processor.image_processor = transformers.AutoImageProcessor.from_pretrained(",
        f'    {arguments}, backend="pil"  # Pillow resized the images in training',
        ")",
        'parts = [{"type": "image", "path": "photo.jpg"}, {"type": "text", "text": "Your prompt"}]',
        "inputs = processor.apply_chat_template(",
        '    [{"role": "user", "content": parts}],',
        '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",',
        ").to(model.device, model.dtype)",
    ]
    return "\n".join([*lines, *_generating(run, base, adapter_of)])


def _generating(run: Run, base: Base, adapter_of: str | None) -> list[str]:
    options = "max_new_tokens=64"
    if adapter_of:  # the base's generation config may lack an end token that the run trained
        options += f", eos_token_id={base.model.generation_config.eos_token_id}"
    if stop := run.config.rollout.stop:
        options += f", stop_strings={stop!r}, tokenizer=tokenizer"
    response = "0" if base.model.config.is_encoder_decoder else "0, inputs.input_ids.shape[1] :"
    return [
        f"output = model.generate(**inputs, {options})",
        f"print(tokenizer.decode(output[{response}], skip_special_tokens=True))",
    ]


def _loading(run: Run, base: Base, location: str, adapter_of: str | None) -> list[str]:
    settings, kind = run.model, kind_of(run.config.classifies)
    trusted = settings.trust_remote_code
    original, auto_class = config_and_class(settings.name, trusted, kind, settings.revision)
    trust = ", trust_remote_code=True" if trusted else ""
    load = f"model = transformers.{auto_class.__name__}.from_pretrained"
    tokenizer = f"tokenizer = transformers.AutoTokenizer.from_pretrained({location!r}{trust})"
    if not adapter_of:
        return ["import transformers", "", tokenizer, f"{load}({location!r}{trust})"]

    arguments = f"{adapter_of!r}{trust}"
    if settings.revision and is_hub_id(settings.name):
        arguments += f", revision={settings.revision!r}"
    if run.config.classifies:
        arguments += ", num_labels=1, ignore_mismatched_sizes=True"
    lines = ["import peft", "import transformers", "", tokenizer, f"{load}(\n    {arguments}\n)"]
    if base.embedded_tokens > original.get_text_config().vocab_size:
        lines.append(f"model.resize_token_embeddings({base.embedded_tokens})")
    if run.config.classifies:
        pad = base.model.config.get_text_config().pad_token_id
        lines.append(f"model.config.get_text_config().pad_token_id = {pad}")
    return [*lines, f"model = peft.PeftModel.from_pretrained(model, {location!r})"]
