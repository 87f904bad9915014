"""What a trainer's updates leave unloaded in a model. test_trainers.py has engines."""

import copy
import functools
import pickle
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.model_loading import loaded
from tests.guard.test_loading import LAYER, OUR_KERNELS, quantized, says
from tests.guard.trainer import weights
from tests.quant.checkpoints import edit_config


class Trained:
    """A model, and a worker's view of it."""

    def __init__(self, model, config):
        self.model, self.config = model, config
        self.worker = SimpleNamespace(
            get_model=lambda: model, has_incomplete_weight_update=bool
        )

    def why_not_ready(self):
        from vllm.longtail.guard.weights.updates import why_not_ready

        return why_not_ready(self.worker)

    def send(self, tensors):
        for item in tensors:
            self.model.load_weights([item])

    @contextmanager
    def reloading(self):
        from vllm.model_executor.model_loader import reload

        reload.start_reload(self.model)
        yield
        reload.finish_reload(self.model, self.config.model_config, torch.device("cpu"))


def _run(scenario, folder, arguments, mode="auto"):
    with (
        mock.patch.dict("os.environ", VLLM_RELOAD_MODE=mode),
        loaded(folder, **arguments) as (model, config),
    ):
        scenario(Trained(model, config), folder)


@pytest.fixture
def play(loader):
    def run(scenario, folder, mode="auto", **arguments):
        loader(_run, scenario, folder, {"load_format": "dummy"} | arguments, mode)

    return run


def _in_many_calls(last, named, trained, folder):
    assert trained.why_not_ready() is None  # a benchmark
    trained.send(weights(folder, without=last))
    says(trained.why_not_ready(), "still hold dummy values (1)", named)
    trained.send(weights(folder, only=last))
    assert trained.why_not_ready() is None
    trained.send(weights(folder, only=last))  # now a part is an update too
    assert trained.why_not_ready() is None


@pytest.mark.parametrize(
    ("last", "named"),
    [
        ("1.self_attn.k_proj", "qkv_proj.weight (lacks shard k)"),
        ("1.mlp.experts.7.up_proj", "(lacks half of expert 7)"),
        ("lm_head", "lm_head.weight"),
    ],
)
def test_a_dummy_model_must_be_sent_everything(play, experts, last, named):
    play(functools.partial(_in_many_calls, last, named), experts)


def _reload_without_a_shard(trained, folder):
    with trained.reloading():
        trained.send(weights(folder, without="1.self_attn.v_proj.qweight"))
        says(trained.why_not_ready(), "has not finished")
    says(trained.why_not_ready(), f"{LAYER}.self_attn.qkv_proj.qweight (lacks shard v)")
    with trained.reloading():
        trained.send(weights(folder))
    assert trained.why_not_ready() is None


@pytest.mark.parametrize("load_format", ["dummy", "auto"])
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_quantized_layer_is_reloaded_whole(play, dense, mode, load_format):
    folder = quantized(dense, "awq")
    play(_reload_without_a_shard, folder, mode, load_format=load_format, **OUR_KERNELS)


def _reload_one_layer(is_enough, trained, folder):
    with trained.reloading():
        trained.send(weights(folder, only=LAYER))
    assert (trained.why_not_ready() is None) == is_enough


@pytest.mark.parametrize("load_format", ["dummy", "auto"])
def test_one_layer_is_an_update_only_to_real_weights(play, dense, load_format):
    scenario = functools.partial(_reload_one_layer, load_format == "auto")
    play(scenario, dense, "layerwise", load_format=load_format)


def _reload_directly_without_a_shard(is_padded, trained, folder):
    trained.model.get_parameter(
        f"{LAYER}.self_attn.qkv_proj.weight"
    ).fill_on_reload = is_padded
    with trained.reloading():
        trained.send(weights(folder, without="1.self_attn.k_proj"))
    assert ("(lacks shard k)" in (trained.why_not_ready() or "")) == is_padded


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_direct_reload_keeps_old_values_unless_it_zeroes_padding(
    play, dense, is_padded
):
    scenario = functools.partial(_reload_directly_without_a_shard, is_padded)
    play(scenario, dense, "direct", load_format="auto")


def _write_directly(trained, folder):
    from vllm.longtail.guard.weights.updates import note_update

    note_update(trained.worker)
    *others, (last_name, last) = trained.model.named_parameters()
    for _, parameter in others:
        parameter.normal_()
    says(trained.why_not_ready(), "dummy values (1)", last_name)
    last.normal_()
    assert trained.why_not_ready() is None


def test_a_transport_may_write_to_the_parameters_itself(play, dense):
    play(_write_directly, dense)


def _send_bad_tensors(trained, folder):
    trained.send(weights(folder))
    ((name, norm),) = weights(folder, only="model.norm")
    trained.send([(name, norm.float() * 1e6)])
    says(trained.why_not_ready(), "do not fit fp16", name)
    trained.send([(name, norm)])
    assert trained.why_not_ready() is None
    trained.send([(f"{LAYER}.mlp.down_proj.bias", norm)])
    says(trained.why_not_ready(), "nothing consumed", "down_proj.bias")


def test_an_update_is_judged_like_a_checkpoint(play, dense):
    play(_send_bad_tensors, dense)


def _send_tied(trained, folder):
    ((name, embedding),) = weights(folder, only="embed_tokens")
    trained.send([("lm_head.weight", embedding), *weights(folder, without="lm_head")])
    assert trained.why_not_ready() is None
    trained.send([(name, 2 * embedding)])
    assert trained.why_not_ready() is None


def test_a_tied_head_may_be_sent_or_not(play, dense):
    edit_config(dense, tie_word_embeddings=True)
    play(_send_tied, dense)


class PlainModel(torch.nn.Module):
    """A plugin's model. Upstream's own layers cannot be copied, guarded or not."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(4)

    def load_weights(self, tensors):
        from vllm.model_executor.models.utils import AutoWeightsLoader

        return AutoWeightsLoader(self).load_weights(tensors)


def _as_plain_model(config):
    create = "vllm.model_executor.model_loader.base_loader.initialize_model"
    return mock.patch(create, lambda **arguments: PlainModel())


def _pickled(model):
    return pickle.loads(pickle.dumps(model))


def _load_into_a_copy(duplicate, trained, folder):
    name, values = "norm.weight", torch.arange(4.0).half()
    model = duplicate(duplicate(trained.model))
    assert model.load_weights([(name, values)]) == {name}
    assert torch.equal(model.norm.weight, values)
    assert not torch.equal(trained.model.norm.weight, values)
    # The original is still a dummy model that nobody has updated, and still guarded.
    assert trained.why_not_ready() is None
    trained.send([(name, values)])
    says(trained.why_not_ready(), "still hold dummy values (1)", "norm.bias")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickled])
def test_a_copy_of_the_model_loads_weights_of_its_own(play, dense, duplicate):
    scenario = functools.partial(_load_into_a_copy, duplicate)
    # For a direct reload, upstream keeps weak references on the model itself.
    play(scenario, dense, "layerwise", pretend=_as_plain_model)


def _send_a_part_unchallenged(trained, folder):
    trained.send(weights(folder, only=LAYER))
    assert trained.why_not_ready() is None


def test_the_switch_turns_it_off(play, dense):
    off = {"longtail": {"check_updates": False}}
    play(_send_a_part_unchallenged, dense, additional_config=off)
