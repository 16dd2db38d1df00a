"""Stream an answer from a running server, with or without an adapter.

make serve-vllm   ARGS="--enable-lora --lora-modules mine=ADAPTER_FOLDER"
make serve-sglang ARGS="--enable-lora --lora-paths mine=ADAPTER_FOLDER"
python examples/chat_with_server.py --adapter mine "What is gravity?"
"""

import argparse

from openai import OpenAI


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--adapter", help="the name that the server was given for it")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()

    client = OpenAI(base_url=f"{args.url}/v1", api_key="unused")
    base = client.models.list().data[0]
    model = base.id
    if args.adapter:
        model = f"{base.id}:{args.adapter}" if base.owned_by == "sglang" else args.adapter
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": args.prompt}],
        temperature=args.temperature,
        max_tokens=args.max_tokens,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
