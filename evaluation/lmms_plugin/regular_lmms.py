"""`--model regular` for lmms-eval: a run under transformers alone, in the precision that eval.py uses.

lmms-eval's own `huggingface` model loads these backbones without their LM head, and its Qwen models do not take
trust_remote_code, so they would skip the latent steps.
"""

from typing import Any

import torch
from accelerate import Accelerator
from lmms_eval.api.model import lmms
from lmms_eval.models.registry_v2 import ModelManifest
from lmms_eval.protocol import ChatMessages
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import find_adapter_config_file

MANIFEST = ModelManifest(model_id="regular", chat_class_path="regular_lmms.ReGuLaR")


class ReGuLaR(lmms):
    is_simple = False  # it takes chat messages

    def __init__(self, pretrained: str, batch_size: int | str = 1, device: str | None = None) -> None:
        super().__init__()
        if find_adapter_config_file(pretrained):
            raise ValueError(f"{pretrained} is a LoRA adapter; merge it first, with `python prepare.py export`")
        self.accelerator, self.batch_size = Accelerator(cpu=device == "cpu"), int(batch_size)
        self.device = self.accelerator.device
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        is_recent = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 8
        dtype = torch.bfloat16 if is_recent else torch.float32  # as in common/machine.py, which this cannot import
        self.model = AutoModelForImageTextToText.from_pretrained(
            pretrained, trust_remote_code=True, dtype=dtype, use_kernels=False
        )
        if "added" not in getattr(self.model.config, "regular", {}):  # runs record this from format 3 on
            raise ValueError(
                f"{pretrained} is a stock model, or an older run that needs `python prepare.py export` first"
            )
        self.model.to(self.device)
        self.processor = AutoProcessor.from_pretrained(pretrained, padding_side="left")

    def generate_until(self, requests: list[Any]) -> list[str]:
        replies = []
        for first in tqdm(range(0, len(requests), self.batch_size), desc="answering", disable=self.rank > 0):
            chats, asked = [], [request.args for request in requests[first : first + self.batch_size]]
            for _, to_messages, _, number, task, split in asked:
                chats.append(ChatMessages(messages=to_messages(self.task_dict[task][split][number])).to_hf_messages())
            replies += self.answer(chats, [options for _, _, options, *_ in asked])
        return replies

    def answer(self, chats: list[Any], options: list[dict[str, Any]]) -> list[str]:
        """Greedily. The options are those of each chat's task."""
        if any(one.get("temperature") for one in options):
            raise ValueError("this plug-in decodes greedily; give --gen_kwargs temperature=0")
        form = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.processor.apply_chat_template(chats, **form, processor_kwargs={"padding": True}).to(self.device)
        limits = [one.get("max_new_tokens", 1024) for one in options]
        tokens = self.model.generate(**inputs, max_new_tokens=max(limits))[:, inputs["input_ids"].shape[1] :]
        return self.processor.batch_decode(
            [row[:n] for row, n in zip(tokens, limits, strict=True)], skip_special_tokens=True
        )

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        raise NotImplementedError("only `generate` takes the latent steps")

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise NotImplementedError("the model is trained on single questions")
