"""Makes docs/models.md from the family table: python -m tests.families.page"""

from pathlib import Path

from quant_methods.families.table import architectures, families

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TEXT = """# Supported models

To learn whether a checkpoint will load, run `qx inspect MODEL`. It reads only headers, also on the Hub.

## Safetensors

GPTQ, AWQ, FP8 and the other [formats](formats.md) need no entry here. They load into any model class of the installed
transformers, or are refused by name. `make test-models` checks that on every language and image-text model type.

## GGUF

qx reads and writes {count} architectures. Each is tested on a tiny file from llama.cpp's converter, whose float32
output must match that of the dense model to a relative error of 1e-4. [Images](images.md) lists the projectors, and
[Adding a family](adding-a-family.md) shows how to add a row. This page is made from the family table.

| `general.architecture` | Loads as |
|---|---|
{rows}

### Limits

| Architecture | Limit |
|---|---|
| `deci` | Every layer must have the same sizes. The pruned Llama-Nemotron models do not, and are refused. |
| `gemma-embedding` | A file that holds sentence-transformers' dense layers (`dense_2`, `dense_3`) is refused. |
| `falcon-h1`, RoBERTa as `bert` | `qx quantize` cannot make such a file from the dense model. |
| `mpt` | Only the form that transformers has loads: ALiBi, and no biases. |
| `mistral4` | transformers lists this class under `AutoModelForImageTextToText`, not `AutoModelForCausalLM`. |
| `deci`, `internlm2`, `minicpm` | They are written back as `llama` or `granite`, which compute the same. |
| `phimoe`, Bamba | llama.cpp computes these differently from transformers. qx follows transformers. |
"""


def page():
    rows = []
    for architecture in architectures():
        classes = sorted({family.model_class for family in families() if family.gguf == architecture})
        rows.append(f"| `{architecture}` | {', '.join(f'`{name}`' for name in classes)} |")
    return TEXT.format(count=len(rows), rows="\n".join(rows))


if __name__ == "__main__":
    PAGE.write_text(page())
