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
| `gemma-embedding` | Only sentence-transformers applies a file's dense layers (`dense_2`, `dense_3`). `qx dequantize` leaves them out with a warning, and `qx quantize` refuses such a file. |
| `deepseek4` | If the file packs the small matrices that mix the residual streams, they are held, counted and written back in float32. |
| `mimo2` | Sliding layers must have twice the key heads of the full ones, as transformers assumes. |
| `mpt` | Only the form that transformers has loads: ALiBi, and no biases. |
| `mistral4` | transformers lists this class under `AutoModelForImageTextToText`, not `AutoModelForCausalLM`. Where the file states no temperature for far positions, qx applies transformers' default of 0.1, and llama.cpp none. |
| `deci`, `internlm2`, `minicpm` | They are written back as `llama` or `granite`, which compute the same. |
| `phimoe` | llama.cpp computes it differently from transformers. qx follows transformers. |
| Bamba | transformers always rotates half of each head, and so does qx. llama.cpp rotates all of it if the file says so. |

Other architectures are refused by name. Among them are `step35`, for which transformers has no class without the
vision tower, and `dbrx`.

### Older releases of transformers

Every architecture has also been run on transformers 5.17. A load is refused if it needs a later release:

| Needs | For |
|---|---|
| 5.23 | `mamba2` and `granitehybrid` with more than one state-space group, such as Codestral Mamba |
| 5.24 | `exaone`, and UMT5 with its decoder |
| 5.26 | `minimax-m3` |

Two more differ there just as the dense model does. Gemma 2 caps its attention scores only with
`attn_implementation="eager"`, and before 5.25 Nemotron-H keeps its time steps above 0.001.

## Loading experts

Loading takes time linear in the number of experts. Besides the time that its bytes take, each adds 0.45 ms in GGUF Q8_0
and 0.77 ms in GPTQ: 3 to 5 s for the 6,144 of Qwen3-30B-A3B. That is CPU time on two AMD Zen 3 cores, from
`python -m benchmarks.expert_loading`, and includes reading and repacking three tiny matrices.
"""  # noqa: E501


def page():
    rows = []
    for architecture in architectures():
        classes = sorted({family.model_class for family in families() if family.gguf == architecture})
        rows.append(f"| `{architecture}` | {', '.join(f'`{name}`' for name in classes)} |")
    return TEXT.format(count=len(rows), rows="\n".join(rows))


if __name__ == "__main__":
    PAGE.write_text(page())
