"""Let torch code use "cuda" tensors, which say so when asked and compute on the CPU."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tools.rehearsal import events
from tools.rehearsal.mock import graphs, memory
from tools.rehearsal.mock.memory import card_of, place, tensors_in
from tools.rehearsal.mock.runtime import replace

Function = Callable[..., Any]

# Custom ops, by qualified name: these handlers run in place of torch's dispatcher.
op_handlers: dict[str, Function] = {}

_HOST = torch.device("cpu")
_READS_ON_HOST = {
    *(Tensor.item, Tensor.tolist, Tensor.nonzero, torch.nonzero),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
}


def _getter(name: str) -> Function:
    return getattr(Tensor, name).__get__


# What a tensor on a card answers differently, given the card's index.
_ANSWERS: dict[Function, Callable[[int], object]] = {
    _getter("device"): lambda card: torch.device("cuda", card),
    _getter("is_cuda"): lambda card: True,
    _getter("is_cpu"): lambda card: False,
    Tensor.get_device: lambda card: card,
}


class CardTensors(TorchFunctionMode):
    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            packet: Any = getattr(function, "overloadpacket", function)
            if handler := op_handlers.get(packet._qualified_op_name):
                with self:
                    return handler(*args, **kwargs)
        elif function in _ANSWERS and (card := card_of(args[0])) is not None:
            return _ANSWERS[function](card)
        elif function in _TRANSFERS:
            return _TRANSFERS[function](*args, **kwargs)
        elif function in (torch.mm, torch.bmm, torch.addmm) and "out_dtype" in kwargs:
            # torch has these for cards alone.
            dtype = kwargs.pop("out_dtype")
            args = [_to(each, dtype) for each in args]
        elif function is functional.interpolate and card_of(args[0]) is not None:
            # It antialiases 16-bit types on cards alone.
            wide = _compute(function, [_to(args[0], torch.float32), *args[1:]], kwargs)
            return _to(wide, args[0].dtype)
        return _compute(function, args, kwargs)


def _card_named(device: Any) -> int | None:
    device = torch.device("cuda", device) if isinstance(device, int) else device
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return memory.selected_card if device.index is None else device.index


def _compute(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = list(tensors_in((args, kwargs)))
    card = next((c for c in map(card_of, inputs) if c is not None), None)
    if card is not None and function in _READS_ON_HOST:
        graphs.forbid_synchronization(function.__name__)
    if card is not None and function is functional.scaled_dot_product_attention:
        events.note("op", "aten::scaled_dot_product_attention")
    if card is not None and function is Tensor.numpy:
        raise TypeError("can't convert a cuda tensor to numpy")
    device = kwargs.get("device")
    if device is None and function in torch.utils._device._device_constructors():
        device = torch.utils._device.CURRENT_DEVICE
    if device is not None:
        if inputs and function in (torch.as_tensor, torch.asarray):
            return _to(inputs[0], device=device, dtype=kwargs.get("dtype"))
        card = _card_named(device)
        kwargs["device"] = device if card is None else _HOST
    kwargs.pop("pin_memory", None)
    if card is None:
        return function(*args, **kwargs)
    return _compute_on(card, partial(function, *args, **kwargs), inputs)


def _compute_on(card: int, call: partial[Any], inputs: list[Tensor]) -> Any:
    result = call()
    outputs = list(tensors_in(result))
    with torch._C.DisableTorchFunction():
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        fresh = {
            position: place(tensor, card)
            for position, tensor in enumerate(outputs)
            if tensor.untyped_storage()._cdata not in known
        }
        if "empty" in call.func.__name__:
            for tensor in fresh.values():
                memory.mark_uninitialized(tensor)
    if graphs.is_capturing() and (outputs or result is None):
        graphs.launch(partial(_repeat, call, fresh))
    return result


def _repeat(call: partial[Any], outputs: dict[int, Tensor]) -> None:
    if "empty" not in call.func.__name__:
        again = list(tensors_in(call()))
        for position, output in outputs.items():
            output.copy_(again[position])


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    source = card_of(tensor)
    if args and isinstance(args[0], Tensor):
        card = card_of(args[0])
        device = args[0].device if card is None else torch.device("cuda", card)
        args = (device, args[0].dtype)
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    target = source if device is None else _card_named(device)
    if source is not None and target is None:
        graphs.forbid_synchronization("a copy to the host")
    call = partial(
        Tensor.to,
        tensor,
        device=device if target is None else None,
        dtype=dtype,
        copy=copy or source != target,
        memory_format=layout or torch.preserve_format,
    )
    return call() if target is None else _compute_on(target, call, [tensor])


def _is_pinned(tensor: Tensor) -> bool:
    """Upstream stages a NumPy array in pinned memory, and counts on that copy to be
    contiguous. Other host tensors may as well be pinned."""
    is_borrowed = not tensor.untyped_storage().resizable()
    return card_of(tensor) is None and (tensor.is_contiguous() or not is_borrowed)


_TRANSFERS: dict[Function, Function] = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor, **_: _to(tensor, _HOST),
    Tensor.cuda: lambda tensor, device=None, **_: _to(tensor, device or "cuda"),
    Tensor.pin_memory: lambda tensor: tensor,
    Tensor.is_pinned: _is_pinned,
}


def install() -> None:
    """A mode belongs to one thread, so each new thread enters its own."""
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_in_mode(thread: threading.Thread) -> None:
        with CardTensors():
            bootstrap(thread)

    replace(threading.Thread, _bootstrap_inner=bootstrap_in_mode)
    CardTensors().__enter__()
