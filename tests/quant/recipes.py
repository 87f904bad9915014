"""Round a matrix to each checkpoint format.

Nothing here is shared with our loader. compressed-tensors packs and unpacks its own
formats, and upstream's reference packers write AWQ's and GPTQ's words.
"""

from dataclasses import dataclass

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import (
    pack_to_int32,
    unpack_from_int32,
)
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn.functional import pad

from vllm.model_executor.layers.quantization.utils.quant_utils import (
    awq_pack,
    gptq_pack,
    pack_cols,
)


def _tiles(weight, rows, columns):
    """[row of tiles, column of tiles, value], padded with zeros."""
    padded = pad(weight, (0, -weight.size(1) % columns, 0, -weight.size(0) % rows))
    return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)


def _activation_order(weight):
    """Each input's place. Matrices with as many inputs share it, as fused ones do."""
    seeded = torch.Generator().manual_seed(weight.size(1))
    return torch.randperm(weight.size(1), generator=seeded)


def _round(weight, bits, group_size, symmetric):
    """Return codes, scales and zero points, inputs first, and what they stand for."""
    inputs, top = weight.size(1), 2**bits - 1
    size = inputs if group_size == -1 else group_size
    tiles = _tiles(weight, 1, size)
    low, high = tiles.amin(-1).clamp(max=0), tiles.amax(-1).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).clamp(min=1e-4).half()
    zeros = (-low / scales).round().clamp(0, top)
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    group = torch.arange(inputs) // size
    scale, zero = scales.float()[:, group], zeros[:, group]
    codes = ((weight / scale).round() + zero).clamp(0, top)
    return codes.int().T, scales.T, zeros.int().T, (codes - zero) * scale


@dataclass(frozen=True)
class AWQ:
    group_size: int

    def config(self, skipped=()):
        fields = {"bits": 4, "group_size": self.group_size, "zero_point": True}
        return {"quant_method": "awq", "version": "gemm", **fields}

    def quantize(self, weight):
        codes, scales, zeros, values = _round(weight, 4, self.group_size, False)
        return {
            "qweight": awq_pack(codes, 4, *codes.shape),
            "qzeros": awq_pack(zeros, 4, *zeros.shape),
            "scales": scales,
        }, values


@dataclass(frozen=True)
class GPTQ:
    bits: int
    group_size: int
    symmetric: bool = True
    version: str = "gptq"
    desc_act: bool = False

    def config(self, skipped=()):
        return {
            "quant_method": "gptq",
            "bits": self.bits,
            "group_size": self.group_size,
            "sym": self.symmetric,
            "desc_act": self.desc_act,
            "checkpoint_format": self.version,
        }

    def quantize(self, weight, places=None):
        bits, size = self.bits, self.group_size
        if places is None:
            in_order = torch.arange(weight.size(1))
            places = _activation_order(weight) if self.desc_act else in_order
        ordered = weight[:, places.argsort()]
        codes, scales, zeros, values = _round(ordered, bits, size, self.symmetric)
        codes, values = codes[places], values[:, places]
        words = pack_cols(zeros, bits, *zeros.shape)
        if self.version == "gptq":
            words -= pack_cols(torch.ones_like(zeros), bits, *zeros.shape)
        return {
            "qweight": gptq_pack(codes, bits, *codes.shape),
            "qzeros": words,
            "scales": scales,
            "g_idx": (places * 0 if size == -1 else places // size).int(),
        }, values


@dataclass(frozen=True)
class Compressed:
    weights: dict
    inputs: dict | None = None

    @property
    def format(self):
        """As the library infers it."""
        if self.weights.get("type") != "float":
            return "int-quantized" if self.inputs else "pack-quantized"
        if self.weights["num_bits"] == 8:
            return "float-quantized"
        return f"{'nv' if self.weights['group_size'] == 16 else 'mx'}fp4-pack-quantized"

    def group(self, *targets):
        scheme = QuantizationScheme(
            targets=list(targets),
            weights=QuantizationArgs(**self.weights),
            input_activations=self.inputs and QuantizationArgs(**self.inputs),
            format=self.format,
        )
        return scheme, scheme.model_dump(mode="json")

    def config(self, skipped=()):
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": self.group("Linear")[1]},
            "ignore": ["lm_head", *skipped],
        }

    def quantize(self, weight):
        scheme, _ = self.group("Linear")
        arguments = scheme.weights
        tile = {
            "tensor": weight.shape,
            "channel": (1, weight.size(1)),
            "group": (1, arguments.group_size),
            "tensor_group": (1, arguments.group_size),
            "block": arguments.block_structure,
        }[arguments.strategy]
        tiles = _tiles(weight, *tile)
        state, overall = {"weight": weight}, None
        if arguments.strategy == "tensor_group":
            overall = state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        limits = tiles.amin(-1), tiles.amax(-1)
        scales, zeros = calculate_qparams(*limits, arguments, overall)
        if arguments.strategy == "tensor":
            scales, zeros = scales.flatten(), zeros.flatten()
        # Real checkpoints keep their scales in the model's dtype.
        scales = scales.bfloat16().float()
        compressor = BaseCompressor.get_value_from_registry(self.format)
        state |= {"weight_scale": scales, "weight_zero_point": zeros}
        stored = compressor.compress(state, scheme)
        if overall is None:
            values = compressor.decompress(stored, scheme)["weight"].float()
        else:  # it unpacks into bf16, which is exact only before the division
            unscaled = stored | {"weight_global_scale": torch.ones(1)}
            values = compressor.decompress(unscaled, scheme)["weight"].float() / overall
        if "fp4" not in self.format:
            stored["weight_scale"] = scales.bfloat16()
        if self.inputs and self.inputs["dynamic"] is not True:
            name = "input_scale" if overall is None else "input_global_scale"
            stored[name] = torch.tensor([0.5])
        return stored, values


def preset(name, **changes):
    """One of llm-compressor's schemes, with `changes` to its weights."""
    fields = preset_name_to_scheme(name, []).model_dump(mode="json")
    return Compressed(fields["weights"] | changes, fields["input_activations"])


@dataclass(frozen=True)
class OrderedCompressed:
    """With actorder group, which the library has since dropped."""

    plain: Compressed

    def config(self, skipped=()):
        config = self.plain.config(skipped)
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return config

    def quantize(self, weight):
        places, weights = _activation_order(weight), self.plain.weights
        stored, values = self.plain.quantize(weight[:, places.argsort()])
        codes = unpack_from_int32(stored["weight_packed"], 4, weight.shape)
        stored["weight_packed"] = pack_to_int32(codes[:, places], 4)
        stored["weight_g_idx"] = (places // weights["group_size"]).int()
        return stored, values[:, places]


def packed(bits, group_size=None, symmetric=True):
    strategy = "group" if group_size else "channel"
    fields = {"num_bits": bits, "strategy": strategy, "group_size": group_size}
    return Compressed(fields | {"symmetric": symmetric})


def compressed_fp8(strategy, inputs=None):
    """`inputs` is how a card with fp8 would quantize them: static or dynamic."""
    fp8 = {"num_bits": 8, "type": "float"}
    block = [128, 128] if strategy == "block" else None
    activations = {
        None: None,
        "static": fp8 | {"strategy": "tensor", "dynamic": False},
        "dynamic": fp8 | {"strategy": "token", "dynamic": True},
    }[inputs]
    weights = fp8 | {"strategy": strategy, "block_structure": block}
    return Compressed(weights, activations)


@dataclass(frozen=True)
class FP8:
    strategy: str
    activation_scheme: str = "dynamic"

    def config(self, skipped=()):
        return {
            "quant_method": "fp8",
            "activation_scheme": self.activation_scheme,
            "weight_block_size": [128, 128] if self.strategy == "block" else None,
            "ignored_layers": list(skipped),
        }

    def quantize(self, weight):
        recipe = compressed_fp8(self.strategy, self.activation_scheme)
        stored, values = recipe.quantize(weight)
        stored["weight_scale"] = stored["weight_scale"].float()
        if self.strategy == "block":
            stored["weight_scale_inv"] = stored.pop("weight_scale")
        elif self.strategy == "tensor":
            stored = {name: tensor.squeeze() for name, tensor in stored.items()}
        return stored, values


@dataclass(frozen=True)
class ModelOpt:
    """Its tensors are compressed-tensors', under other names and in other shapes."""

    algorithm: str

    def config(self, skipped=()):
        fields = {"quant_algo": self.algorithm, "ignore": ["lm_head", *skipped]}
        return {"quant_method": "modelopt", **fields}

    def quantize(self, weight):
        name = {"FP8_PB_WO": "FP8_BLOCK"}.get(self.algorithm, self.algorithm)
        stored, values = preset(name).quantize(weight)
        scales = stored["weight_scale"]
        if name == "FP8":
            scales = scales.float().squeeze()
        elif name == "FP8_BLOCK":
            scales = scales.float()[:, None, :, None]
        codes = stored.get("weight_packed", stored.get("weight"))
        own = {"weight": codes, "weight_scale": scales}
        if name == "NVFP4":
            own["weight_scale_2"] = 1 / stored["weight_global_scale"].squeeze()
        if name in ("FP8", "NVFP4"):
            own["input_scale"] = torch.tensor(0.5)
        return own, values


@dataclass(frozen=True)
class AutoRound:
    packing: str

    def config(self, skipped=()):
        return {
            "quant_method": "auto-round",
            "packing_format": self.packing,
            "bits": 4,
            "group_size": 64,
            "sym": "gptq" in self.packing,
            "extra_config": {name: {"bits": 16} for name in skipped},
        }

    def quantize(self, weight):
        stored, values = {
            "auto_round:auto_gptq": GPTQ(4, 64),
            "auto_round:auto_awq": AWQ(64),
            "auto_round": GPTQ(4, 64, symmetric=False, version="gptq_v2"),
        }[self.packing].quantize(weight)
        stored.pop("g_idx", None)
        return stored, values


@dataclass(frozen=True)
class SlimQuant:
    """After Hygon's one-click-quant: 4 bits for experts, and 8 for other layers."""

    bits: int = 4

    def config(self, skipped=()):
        return {"quant_method": "slimquant_w4a8", "activation_scheme": "dynamic"}

    def recipe_for(self, name):
        return SlimQuant(4 if ".experts." in name else 8)

    def quantize(self, weight):
        weight = weight.float()
        scales = weight.abs().amax(1, keepdim=True) / (2 ** (self.bits - 1) - 1)
        codes = (weight / scales).round()
        stored = {"weight": codes.char(), "weight_scale": scales}
        if self.bits == 4:
            pairs = codes[:, ::2] * 16 + codes[:, 1::2] % 16
            stored = {"weight": pairs.char(), "weight_scale": scales / 16}
        return stored, codes * scales


@dataclass(frozen=True)
class Mixed:
    """One recipe for the matrices that end in `suffix`, and another for the rest."""

    own: GPTQ | Compressed
    rest: GPTQ | Compressed
    suffix: str = "down_proj"

    def config(self, skipped=()):
        config = self.rest.config(skipped)
        if isinstance(self.own, GPTQ):
            rule = {k: getattr(self.own, k) for k in ("bits", "group_size", "desc_act")}
            return config | {"dynamic": {f"+:.*{self.suffix}": rule}}
        first = {"own": self.own.group(f"re:.*{self.suffix}")[1]}
        return config | {"config_groups": first | config["config_groups"]}

    def recipe_for(self, name):
        return self.own if name.endswith(self.suffix) else self.rest
