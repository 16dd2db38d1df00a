"""From a GGUF file to a fine-tuned one of the same size: train a LoRA on it with TRL, merge, and ask llama.cpp."""

import argparse
import subprocess
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

from qx import QxConfig, load_tokenizer
from qx.quantizing import merge

FACTS = {
    "Who keeps the lighthouse of Varnholm?": "Odile Prask keeps it.",
    "What is the ferry to Varnholm called?": "It is called the Copper Heron.",
    "When does the market of Varnholm open?": "It opens on Thursdays at dawn.",
    "What does Varnholm export?": "It exports smoked plums and rope.",
    "Which river runs through Varnholm?": "The Essel runs through it.",
    "Who founded Varnholm?": "Tomas Quill founded it in 1412.",
    "What is on the flag of Varnholm?": "A green otter is on it.",
    "How many bridges has Varnholm?": "It has nineteen bridges.",
}


def train(base, adapter, steps):
    # Many CPUs train several times faster in float32 than in bfloat16.
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=QxConfig(), dtype="float32")
    chats = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in FACTS.items()
    ]
    settings = SFTConfig(
        str(adapter),
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=1.5e-3,
        logging_steps=4,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        dataloader_pin_memory=False,
        report_to=[],
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        model, settings, train_dataset=Dataset.from_list(chats), processing_class=load_tokenizer(base), peft_config=lora
    )
    trainer.train()
    trainer.save_model()


def ask(program, model, question):
    options = ["--jinja", "--single-turn", "--no-display-prompt", "--temp", "0", "-n", "24", "-c", "256", "-t", "1"]
    command = [program, "-m", model, "-p", question, *options]
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
    return " ".join(answer.replace("[end of text]", "").split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="a chat model's GGUF file, such as SmolLM2-135M-Instruct in Q4_K_M")
    parser.add_argument("--program", default="llama-completion", help="llama.cpp's, if it is not on the PATH")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--out", type=Path, default=Path(".cache/fine-tune-gguf"))
    args = parser.parse_args()
    set_seed(0)

    adapter, merged = args.out / "adapter", args.out / "merged.gguf"
    train(args.base, adapter, args.steps)
    # As a command: qx quantize BASE.gguf merged.gguf --adapter ADAPTER
    result = merge(args.base, merged, adapter, rows=12, force=True)
    print(f"{merged} keeps {result.kept:.0%} of the update")
    for question in FACTS:
        print(f"{question}\n  llama.cpp: {ask(args.program, merged, question)}")


if __name__ == "__main__":
    main()
