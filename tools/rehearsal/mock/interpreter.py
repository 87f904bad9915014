"""Run a Triton kernel on the CPU, in a process that also compiles kernels.

Triton's own switch, TRITON_INTERPRET, would replace compilation altogether.
"""

import ast
import dataclasses
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter as upstream
from triton.runtime.jit import JITFunction

# The interpreter has no libdevice, so torch's functions of the same meaning stand in.
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    name: getattr(torch, name)
    for name in ("erf", "exp", "exp2", "expm1", "log", "log1p", "log2", "pow", "tanh")
} | {"rsqrt": torch.rsqrt, "sqrt": torch.sqrt, "isnan": torch.isnan}

_builder = upstream.interpreter_builder
_paused = False
# One byte that the engine's processes share.
_starting_up = mmap.mmap(-1, 1)


@contextmanager
def paused() -> Iterator[None]:
    """Compile and check kernels, but do not run them."""
    global _paused
    before, _paused = _paused, True
    try:
        yield
    finally:
        _paused = before


@contextmanager
def starting_up() -> Iterator[None]:
    """Run only the model runner's kernels. Those of the model's layers are compiled and
    checked, but slow to interpret, and their work on dummy batches is thrown away."""
    global _starting_up
    # A new byte, so that a job which is killed leaves no trace in the next.
    _starting_up = mmap.mmap(-1, 1)
    _starting_up[0] = 1
    try:
        yield
    finally:
        _starting_up[0] = 0


def run(kernel: JITFunction, grid: Sequence[int], arguments: Sequence[Any]) -> None:
    if _paused or (_starting_up[0] and not kernel.module.startswith("vllm.v1.")):
        return
    run_programs(kernel, grid, arguments, numpy.ndindex(*grid))


def run_programs(
    kernel: JITFunction,
    grid: Sequence[int],
    arguments: Sequence[Any],
    programs: Iterable[Sequence[int]],
) -> None:
    values = {
        parameter.name: _argument(parameter, value)
        for parameter, value in zip(kernel.params, arguments, strict=True)
    }
    with _interpreted_language(), numpy.errstate(all="ignore"):
        _builder.set_grid_dim(*grid)
        for index in programs:
            _builder.set_grid_idx(*index)
            _rewritten(kernel.fn)(**values)


def _argument(parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr:
        return value
    if isinstance(value, float):
        return upstream.interpreter_semantic.to_tensor(value)
    return upstream._implicit_cvt(value)


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


class _AsCompiled(upstream.ASTTransformer):
    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """The interpreter replaces `tl.exp`, but not an alias such as `exp`."""
        value: Any = self._names.get(node.id)
        is_builtin = isinstance(value, FunctionType) and tl.core.is_builtin(value)
        if is_builtin and isinstance(node.ctx, ast.Load):
            return _expression(f"tl.{value.__name__}")
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self.visit(node.value)
        return super().visit_Assign(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        """A loop's index is a tensor to the compiler, but an int to the interpreter."""
        self.generic_visit(node)
        source = ast.unparse(node.iter)
        if source.startswith(("range(", "tl.range(")):
            indices = f"(interpreter_semantic.to_tensor(i) for i in {source})"
            node.iter = _expression(indices)
        return node


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    rewriter = upstream.FunctionRewriter(function)
    rewriter.ast_transformer = _AsCompiled(function.__globals__)
    return rewriter.rewrite_ast()


def _both_languages() -> None:
    """Triton patches the modules that it finds among a function's globals."""


_core = tl.core  # for _both_languages


@contextmanager
def _interpreted_language() -> Iterator[None]:
    scope = upstream._patch_lang(_both_languages)
    scope.set_attr(JITFunction, "__call__", _call_nested)
    # It is a third of the time, and only feeds assertions that are compiled out.
    options = dataclasses.replace(_builder.options, sanitize_overflow=False)
    scope.set_attr(_builder, "options", options)
    for name, function in _LIBDEVICE.items():
        scope.set_attr(libdevice, name, _elementwise(function))
    try:
        yield
    finally:
        scope.restore()


def _call_nested(self: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(self.fn)(*args, **kwargs)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        tensors = [upstream.interpreter_semantic.to_tensor(each) for each in operands]
        result = function(*(torch.tensor(each.handle.data) for each in tensors))
        dtype = tl.int1 if result.dtype == torch.bool else tensors[0].dtype
        shape = tensors[0].shape
        handle = upstream.TensorHandle(result.numpy(), dtype)
        return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)

    return call
