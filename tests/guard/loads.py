"""Damage checkpoints, and ask the guard about them."""

from contextlib import contextmanager

from safetensors.torch import load_file, save_file

from benchmarks.model_loading import loaded


def refusal(folder, **arguments):
    """The guard's message, or None if the model loads."""
    from vllm.longtail.checkpoint.findings import WeightsError

    try:
        with loaded(folder, **arguments):
            return None
    except WeightsError as error:
        return str(error)


@contextmanager
def editing(folder):
    """The checkpoint's tensors, which are saved again at the end."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})
