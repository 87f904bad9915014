"""Sound checkpoints, and what trainers and editors make of them."""

import json
import re
from dataclasses import replace
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from tools.rehearsal import families
from tools.rehearsal.checkpoints import write_checkpoint

WEIGHTS = "model.safetensors"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
DOWN = "model.layers.0.mlp.down_proj"
TEMPLATE = (
    "{% for m in messages %}<bos>{{ m.role }}:{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant:{% endif %}"
)


def _text(model_type, tied):
    config = {**families.QWEN3.config, "tie_word_embeddings": tied}
    family = replace(families.QWEN3, model_type=model_type, config=config)
    return partial(write_checkpoint, family)


SOUND = {
    "qwen3": _text("qwen3", tied=False),
    "tied": _text("qwen3", tied=True),
    "gemma2": _text("gemma2", tied=False),
    "cohere": _text("cohere", tied=False),
    "gemma3": partial(write_checkpoint, families.GEMMA3),
    "qwen2_vl": partial(write_checkpoint, families.QWEN2_VL),
}


def in_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32).eval()


def read(folder, file="config.json"):
    return json.loads((folder / file).read_text())


def edit(folder, file="config.json", **fields):
    (folder / file).write_text(json.dumps(read(folder, file) | fields))


def take(folder, file=WEIGHTS):
    """The tensors, whose file is removed."""
    tensors = {name: each.clone() for name, each in load_file(folder / file).items()}
    (folder / file).unlink()
    return tensors


def put(folder, tensors, file=WEIGHTS):
    tensors = {
        name: each.detach().contiguous().clone() for name, each in tensors.items()
    }
    if file.endswith(".bin"):
        torch.save(tensors, folder / file)
    else:
        save_file(tensors, folder / file, {"format": "pt"})


def rename(pattern, new, folder, file=WEIGHTS):
    tensors = take(folder, file)
    put(folder, {re.sub(pattern, new, k): v for k, v in tensors.items()}, file)


def shard(folder):
    """Save it again as transformers does a large model. Returns the shards' names."""
    model = in_transformers(folder).bfloat16()
    (folder / WEIGHTS).unlink()
    model.save_pretrained(folder, max_shard_size="300KB")
    return sorted(path.name for path in folder.glob("*.safetensors"))


def older(tensors):
    return {name: each.flip(0) for name, each in tensors.items()}


# Each changes a sound folder into one that means the same model.


def stale_index(folder):
    tensors = load_file(folder / WEIGHTS)
    for name in shard(folder):
        (folder / name).unlink()
    put(folder, tensors)


def index_of_another_sharding(folder):
    for name in shard(folder):
        (folder / name).rename(folder / name.replace("-000", "-00"))


def safetensors_index_over_a_pickle(folder):
    stale_index(folder)
    put(folder, take(folder), "pytorch_model.bin")


def names_promise_more(folder):
    for name in shard(folder):
        (folder / name).rename(folder / re.sub(r"of-\d+", "of-00099", name))
    (folder / f"{WEIGHTS}.index.json").unlink()


def earlier_run_beside_shards(folder):
    tensors = load_file(folder / WEIGHTS)
    shard(folder)
    put(folder, older(tensors))


def stale_tensor_in_a_later_shard(folder):
    first, *_, last = shard(folder)
    put(folder, older(load_file(folder / first)) | take(folder, last), last)


def second_set(file, folder):
    put(folder, older(load_file(folder / WEIGHTS)), file)


def value_head(file, folder):
    head = {
        "v_head.summary.weight": torch.ones(1, 8),
        "v_head.summary.bias": torch.ones(1),
    }
    put(folder, head | (take(folder) if file == WEIGHTS else {}), file)


def compiled(folder):
    put(folder, torch.compile(in_transformers(folder).bfloat16()).state_dict())


def data_parallel_pickle(folder):
    model = torch.nn.DataParallel(in_transformers(folder).bfloat16())
    (folder / WEIGHTS).unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def head_tied_in_config(file, folder):
    put(folder, take(folder), file)
    edit(folder, tie_word_embeddings=True)


def stale_quantization(stated, folder):
    edit(folder, quantization_config=stated.to_dict())


def saved_as(encoding, folder):
    for path in folder.glob("*config.json"):
        text = path.read_text().replace("{", "{ // edited\n", 1)
        path.write_text(text, encoding, newline="\r\n")


# By name: the sound kind, the change, and what the log then says.
REPAIRED = {
    "stale index": ("qwen3", stale_index, "index.json: left it out"),
    "other sharding": ("qwen3", index_of_another_sharding, "index.json: left it out"),
    "index over pickle": ("qwen3", safetensors_index_over_a_pickle, "index.json: left"),
    "names promise more": ("qwen3", names_promise_more, "needs no more"),
    "earlier run": ("qwen3", earlier_run_beside_shards, "does not list it"),
    "tensor twice": ("qwen3", stale_tensor_in_a_later_shard, "stored twice"),
    "variant": ("qwen3", partial(second_set, "model.fp16.safetensors"), "second set"),
    "consolidated": (
        "qwen3",
        partial(second_set, "consolidated.safetensors"),
        "second",
    ),
    "adapter beside": (
        "qwen3",
        partial(second_set, "adapter_model.safetensors"),
        "no part",
    ),
    "value head beside": (
        "qwen3",
        partial(value_head, "value_head.safetensors"),
        "no part",
    ),
    "value head within": ("qwen3", partial(value_head, WEIGHTS), "left out v_head"),
    "torch.compile": ("qwen3", compiled, "took _orig_mod. out"),
    "DataParallel": ("qwen3", data_parallel_pickle, "took module. out"),
    "FSDP": (
        "qwen3",
        partial(rename, r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module."),
        "_checkpoint_wrapped_module",
    ),
    "Lightning": ("qwen3", partial(rename, "^", "model."), "read model.lm_head.* as"),
    "text of a vision model": (
        "qwen3",
        partial(rename, r"^model\.", "model.language_model."),
        "read model.language_model.",
    ),
    "tower in the language model": (
        "qwen2_vl",
        partial(rename, r"^(model\.)?visual\.", "model.language_model.visual."),
        "read model.language_model.visual.* as",
    ),
    "only the head": (
        "tied",
        partial(rename, EMBEDDING, HEAD),
        "read lm_head.* as model.embed_tokens.*",
    ),
    **{
        f"trained head of {kind} in {file}": (
            kind,
            partial(head_tied_in_config, file),
            "has been used instead of tying",
        )
        for kind in ("qwen3", "gemma2", "cohere")
        for file in (WEIGHTS, "pytorch_model.bin")
    },
    "wrapper's class": (
        "qwen3",
        partial(edit, architectures=["PeftModelForCausalLM"]),
        "as Qwen3ForCausalLM",
    ),
    "stale bitsandbytes": (
        "qwen3",
        partial(stale_quantization, transformers.BitsAndBytesConfig(load_in_8bit=True)),
        "no tensor is quantized",
    ),
    "stale FP8": (
        "gemma3",
        partial(stale_quantization, transformers.FineGrainedFP8Config()),
        "no tensor is quantized",
    ),
    "vocab_size": ("qwen3", partial(edit, vocab_size=300), "vocab_size 320"),
    "Notepad": ("qwen2_vl", partial(saved_as, "utf-8-sig"), "byte order mark"),
    "PowerShell": ("qwen3", partial(saved_as, "utf-16"), "UTF-16"),
}
