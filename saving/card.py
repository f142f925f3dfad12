"""The model card. It names no folder of the user's machine, and an export's says nothing of the data."""

from pathlib import Path

from common.files import without_folder
from saving.identity import STARTER
from saving.model_files import NEEDS_OUR_CODE
from saving.run import Run

HEADER = """\
---
pipeline_tag: image-text-to-text
library_name: {library}
---

# {base}, trained with the ReGuLaR code

| | |
|---|---|
| Base | {base} |
| Data | {data} |
| Method | {method} |
| Training | {training} |

"""
METHODS = {
    "regular": "[ReGuLaR](https://arxiv.org/abs/2605.30587), with T = {T} latent steps before the answer",
    "sft": "Plain fine-tuning, with no latent steps (T = 0)",
    "text": "The text baseline: it writes its facts, then `</think>`, then the answer (T = 0)",
}
PRIVATE = """\
**This folder holds training photos, examples and paths.** To share the model, run
`python prepare.py export FOLDER --out NEW`, and share that folder.

"""
OWN_LOOP = "By a loop of the author's own. It is not known which photos it was trained on, so none counts as held out"
PATHS = """\
This folder names a path on the machine that wrote it. To share the model, run
`python prepare.py export FOLDER --out NEW`, and share that folder.

"""
STARTERS_PHOTOS = """\
This is the ReGuLaR code's starter model, merged into its base. **It is for research and teaching:** it was trained on
photos of COCO and GQA, which keep their owners' licences, and many of those are non-commercial.

"""
ADAPTER = """\
This is a LoRA adapter. With the ReGuLaR code, `python infer.py --checkpoint FOLDER` asks it. For transformers alone,
merge it with `python prepare.py export FOLDER --out NEW`.
"""
USAGE = """\
```python
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
processor = AutoProcessor.from_pretrained(folder)
content = [{"type": "image", "path": "x.jpg"}, {"type": "text", "text": "What is the cup on?"}]
chat = [{"role": "user", "content": content}]
inputs = processor.apply_chat_template(
    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
tokens = model.generate(**inputs, max_new_tokens=32)
answer = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
```
"""
REMOTE_CODE = "\nThe flag lets transformers run `modeling_regular.py`. Without it, loading stops with an error.\n"


def card(run: Run, step: int | None, guard: str) -> str:
    config = run.config
    length = f"{config.steps:,} optimiser steps" if config.steps else f"{config.epochs:g} epochs"
    length = f"Up to optimiser step {step:,} of {length}" if step else length
    training = f"{length} with {config.batch_size} examples a batch; `run.json` has every setting"
    header = HEADER.format(
        library="peft" if config.lora else "transformers",
        base=without_folder(run.base),
        data=f"{Path(config.data).name}, whose SHA-256 begins {run.data['examples']}" if run.data else "not recorded",
        method=METHODS[config.mode].format(T=config.latent_steps),
        training=OWN_LOOP if run.own_loop else training,
    )
    if run.export_of == STARTER.name:
        header += STARTERS_PHOTOS
    elif not run.export_of:
        header += PATHS if run.own_loop else PRIVATE
    if guard == NEEDS_OUR_CODE:
        return f"{header}{guard}.\n"
    return header + (ADAPTER if config.lora else USAGE + REMOTE_CODE if guard else USAGE)
