"""Plain PEFT training of a language model with LoRA and AdamW. It imports nothing of dasgd's."""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    for number in ("rank", "length", "batch_size", "iterations"):
        parser.add_argument(number, type=int)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    texts = [json.loads(line)["text"] for line in options.texts.read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    adapter = LoraConfig(task_type="CAUSAL_LM", r=options.rank, lora_alpha=2 * options.rank)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapter).train()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for _ in range(options.iterations):
        chosen = [texts[row] for row in torch.randint(len(texts), (options.batch_size,))]
        batch = tokenizer(chosen, truncation=True, max_length=options.length, return_tensors="pt")
        optimiser.zero_grad()
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimiser.step()
    model.save_pretrained(options.out)


if __name__ == "__main__":
    main()
