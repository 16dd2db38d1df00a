"""What `qx generate --prompt-lookup` and `--draft` gain over plain greedy decoding, on a prompt that edits code.

By default the model is SmolLM2-135M-Instruct in Q8_0, and the draft is the same in Q4_K_M. That draft is too large to
pay, so name a real pair to judge a draft: --model Qwen3-8B-Q4_K_M.gguf --draft Qwen3-0.6B-Q4_0.gguf
"""

import argparse
import time

from benchmarks.llama_cpp import smollm2_gguf
from qx.cli import generate
from qx.cli.generating import Generator
from qx.cli.prompt import Message

PROMPT = '''Rewrite this code with the variable `result` renamed to `totals`. Change nothing else.

```python
def sum_by_customer(orders):
    """Add up the price of each customer's orders, leaving out those that were cancelled."""
    result = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price = price * (1 - order["discount"])
        result[customer] = result.get(customer, 0) + price
    return sorted(result.items(), key=lambda item: item[1], reverse=True)
```'''


def load(*arguments: str) -> Generator:
    parser = argparse.ArgumentParser()
    generate.add_arguments(parser)
    generator = Generator(parser.parse_args([*arguments, "--prompt", PROMPT]), with_images=False)
    generator.load_encoder()
    generator.load_model()
    return generator


def answer(generator: Generator, max_new_tokens: int) -> tuple[list[int], float]:
    """The new tokens, and how many came in a second, the prompt's time included."""
    inputs = generator.encoder.encode_chat([Message("user", PROMPT)])
    start = time.perf_counter()
    output = generator.generate(inputs, max_new_tokens=max_new_tokens, do_sample=False)
    seconds = time.perf_counter() - start
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, len(tokens) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--draft")
    parser.add_argument("--draft-tokens", metavar="N")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=160)
    parser.add_argument("--rounds", metavar="N", type=int, default=3)
    args = parser.parse_args()
    model = args.model or str(smollm2_gguf("Q8_0"))
    draft = args.draft or str(smollm2_gguf("Q4_K_M"))
    guesses = ["--draft-tokens", args.draft_tokens] if args.draft_tokens else []
    generators = {
        "plain": load(model),
        "prompt lookup": load(model, "--prompt-lookup", *guesses),
        "draft model": load(model, "--draft", draft, *guesses),
    }

    answers, best = {}, dict.fromkeys(generators, 0.0)
    for _ in range(args.rounds):
        for name, generator in generators.items():
            answers[name], rate = answer(generator, args.max_new_tokens)
            best[name] = max(best[name], rate)

    print(generators["plain"].encoder.tokenizer.decode(answers["plain"]), end="\n\n")
    print(f"| Best of {args.rounds} | Tokens | Tokens a second | Gain | Same text |\n|---|--:|--:|--:|---|")
    for name, rate in best.items():
        same = "yes" if answers[name] == answers["plain"] else "no"
        print(f"| {name} | {len(answers[name])} | {rate:.1f} | {rate / best['plain']:.2f} | {same} |")


if __name__ == "__main__":
    main()
