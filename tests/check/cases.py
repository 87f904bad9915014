"""A farm's folder of checkpoints: sound, repairable, broken and quantized."""

import functools
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.checkpoint import exports
from tests.checkpoint.exports import DOWN, EMBEDDING, HEAD, WEIGHTS, edit, put, take
from tests.checkpoint.test_weight_files import POINTER
from tests.quant import recipes
from tests.quant.checkpoints import write_quantized
from tools.rehearsal import families
from tools.rehearsal.checkpoints import write_checkpoint

SOUND = exports.SOUND | {
    "experts": partial(write_checkpoint, families.QWEN3_MOE),
    # It runs on the transformers backend.
    "llama": partial(write_checkpoint, families.LLAMA),
    "qwen3_5": partial(write_checkpoint, families.QWEN3_5),
}


@dataclass(frozen=True)
class Case:
    kind: str
    change: object = None
    # On a card that runs the model.
    status: str = "ok"
    cause: str | None = None
    said: str = ""


def without(pattern, folder):
    put(
        folder,
        {name: each for name, each in take(folder).items() if pattern not in name},
    )


def with_tensor(name, shape, folder):
    put(folder, take(folder) | {name: torch.ones(shape, dtype=torch.bfloat16)})


def removed(file, folder):
    (folder / file).unlink()


def written(file, text, folder):
    (folder / file).write_text(text)


def cut_short(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])


def lost_shard(folder):
    removed(exports.shard(folder)[-1], folder)


def equal_copy(folder):
    put(folder, load_file(folder / WEIGHTS), "model (1).safetensors")


def head_is_a_copy(folder):
    tensors = take(folder)
    put(folder, tensors | {HEAD: tensors[EMBEDDING]})


def quantized(recipe, folder):
    with tempfile.TemporaryDirectory() as scratch:
        pair = write_quantized(folder, recipe, Path(scratch))
        shutil.copytree(pair.quantized, folder, dirs_exist_ok=True)


def adapter(folder, base=None, **settings):
    """The folder becomes an adapter, whose base is in a hidden one beside it."""
    import peft

    moved = folder.rename(folder.with_name(f".{folder.name}"))
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings
    )
    peft.get_peft_model(exports.in_transformers(moved), config).save_pretrained(folder)
    if base:
        edit(folder, "adapter_config.json", base_model_name_or_path=base)


def broken(change, cause, said, kind="qwen3"):
    return Case(kind, change, "broken", cause, said)


CASES = {
    **{kind: Case(kind) for kind in SOUND},
    # As transformers saves these, they need a repair.
    "gemma3": Case("gemma3", None, "repaired", "tensors", "vision_model"),
    "qwen3_5": Case("qwen3_5", None, "repaired", "tokenizer"),
    "equal copy": Case("qwen3", equal_copy),
    "head is a copy": Case("tied", head_is_a_copy),
    **{
        name: Case(kind, change, "repaired", said=said)
        for name, (kind, change, said) in exports.REPAIRED.items()
        if "trained head" not in name
    },
    **{
        f"trained head of {kind}": Case(
            kind, partial(exports.head_tied_in_config, WEIGHTS), "repaired", "config"
        )
        for kind in ("qwen3", "gemma2")
    },
    "end of turn": Case(
        "qwen3",
        partial(written, "chat_template.jinja", exports.TEMPLATE.replace("eos", "img")),
        *("repaired", "config", "also stops at '<img>'"),
    ),
    "adapter": Case("qwen3", adapter, "repaired", said="merged the adapter"),
    "pointer": broken(partial(written, WEIGHTS, POINTER), "weight files", "Git LFS"),
    "cut short": broken(cut_short, "weight files", "truncated"),
    "lost shard": broken(lost_shard, "weight files", "missing (1)"),
    "no weights": broken(partial(removed, WEIGHTS), "weight files", "no weight files"),
    "two runs": broken(
        partial(exports.second_set, "model (1).safetensors"), "weight files", "two runs"
    ),
    "lost tensor": broken(partial(without, DOWN), "tensors", f"{DOWN}.weight"),
    "lost part": broken(partial(without, "1.self_attn.k_proj"), "tensors", "shard k"),
    "lost expert": broken(
        partial(without, "1.mlp.experts.5."), "tensors", "expert 5", "experts"
    ),
    "lost head": broken(partial(without, HEAD), "tensors", "tie_word_embeddings"),
    "lost tower": broken(
        partial(without, "visual"), "tensors", "--language-model-only", "qwen2_vl"
    ),
    "dropped bias": broken(
        partial(with_tensor, f"{DOWN}.bias", (256,)), "tensors", "nothing consumed"
    ),
    "dropped matrix": broken(
        partial(with_tensor, "model.layers.0.mlp.experts.0.x.weight", (512, 256)),
        *("tensors", "experts.0.x", "experts"),
    ),
    "other size": broken(partial(edit, intermediate_size=512), "tensors", DOWN),
    "no config": broken(partial(removed, "config.json"), "config", "is missing"),
    "config cut short": broken(
        partial(written, "config.json", '{"a": '), "config", "cut short"
    ),
    "config of another type": broken(
        partial(edit, hidden_size="wide"), "config", "hidden_size"
    ),
    "two bases": broken(partial(edit, rope_theta=5e6), "config", "rope_theta"),
    "empty tokenizer": broken(
        partial(written, "tokenizer.json", ""), "tokenizer", "tokenizer.json: is empty"
    ),
    "no processor": broken(
        partial(removed, "processor_config.json"), "processor", "is missing", "qwen2_vl"
    ),
    "adapter with no base": broken(
        partial(adapter, base="/gone/base"), "config", "not on this machine"
    ),
    "adapter with a head": broken(
        partial(adapter, modules_to_save=["lm_head"]), "tensors", "modules_to_save"
    ),
    "unknown type": Case(
        "qwen3",
        partial(edit, model_type="future", architectures=["FutureForCausalLM"]),
        *("unsupported", "architecture", "future"),
    ),
    "own code": Case(
        "qwen3",
        partial(edit, model_type="house", auto_map={"AutoConfig": "house.Config"}),
        *("unsupported", "remote code", "--trust-remote-code"),
    ),
    "unknown format": Case(
        "qwen3",
        partial(edit, quantization_config={"quant_method": "aqlm"}),
        *("unsupported", "format", "aqlm"),
    ),
}
# The cpu wheel runs these on other kernels than the cards do.
QUANTIZED = {
    "awq": Case("qwen3", partial(quantized, recipes.AWQ(32))),
    "gptq experts": Case("experts", partial(quantized, recipes.GPTQ(4, 32))),
    "fp8": Case("qwen3", partial(quantized, recipes.FP8("tensor", "static"))),
    "w4a16": Case("qwen3", partial(quantized, recipes.packed(4, 32))),
    "groups of 16": Case(
        "qwen3", partial(quantized, recipes.GPTQ(4, 16)), "unsupported", "format", "16"
    ),
}


class Farm:
    """Writes each case when it is first asked for. Tests do not change them."""

    def __init__(self, root):
        self.root = root
        self.sound = functools.cache(self._sound)

    def _sound(self, kind):
        SOUND[kind](folder := self.root / ".sound" / kind)
        return folder

    def __getitem__(self, name):
        if not (folder := self.root / name).exists():
            case = (CASES | QUANTIZED)[name]
            shutil.copytree(self.sound(case.kind), folder)
            if case.change:
                case.change(folder)
        return folder
