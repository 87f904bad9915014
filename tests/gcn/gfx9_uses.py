"""Find where upstream's Python decides something by a test that our chips may pass."""

import ast
import re

from vllm.longtail.hardware.table import CHIPS

# The platform's capability is not among these: ours answers as an older NVIDIA card.
_NAMES = re.compile(
    r"(?i:_?on_(cdna|gfx9|gfx90a))|_GCN_ARCH|gcnArchName|get_cdna_version"
    r"|torch\.cuda\.get_device_capability"
)
_HINT = re.compile(r"(?i)cdna|gfx9|gcn_?arch|cuda\.get_device_capability")
# What get_cdna_version() returns for gfx90a, and for the rest.
_CDNA_VERSIONS = (2, 0)


def uses(package):
    """Each as `file:function:name`, with the file relative to the package."""
    found = set()
    for path in package.rglob("*.py"):
        if _HINT.search(source := path.read_text()):
            file = path.relative_to(package).as_posix()
            found |= {f"{file}:{use}" for use in uses_in(source)}
    return found


def uses_in(source):
    return set(_walk(ast.parse(source), "module"))


def _walk(node, scope):
    if isinstance(node, ast.FunctionDef):
        scope = node.name
    if name := _name(node):
        yield f"{scope}:{name}"
    elif not _singles_out_newer_chips(node):
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, scope)


def _name(node):
    match node:
        case ast.Constant(str(text)) if text.startswith("gfx9"):
            return text if any(chip.startswith(text) for chip in CHIPS) else None
        case ast.Constant(str(text)) | ast.Name(text) if _NAMES.fullmatch(text):
            return text
        case ast.Attribute(attr=attribute):
            names = (attribute, ast.unparse(node))
            return next((name for name in names if _NAMES.fullmatch(name)), None)
    return None


def _singles_out_newer_chips(node):
    """Such as `get_cdna_version() > 2`, or `!= 4`: every one of our chips goes the way
    of a Radeon or of an MI200 there, and not that of the chip which is named."""
    if not isinstance(node, ast.Compare):
        return False
    if ast.unparse(node.left) != "get_cdna_version()":
        return False
    try:
        bound = ast.literal_eval(node.comparators[0])
    except ValueError:
        return False
    bounds = bound if isinstance(bound, tuple) else (bound,)
    is_strict = isinstance(node.ops[0], ast.Gt | ast.LtE)
    return min(bounds) + is_strict > max(_CDNA_VERSIONS)
