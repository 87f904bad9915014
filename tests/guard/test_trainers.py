"""Whole engines, on the cpu wheel and the mocked V100, under a trainer."""

from dataclasses import replace

import pytest

from benchmarks.model_loading import SMALL
from tests.guard.test_loading import LAYER, says
from tests.quant.engines import NEW_TOKENS, assert_agrees
from tools.rehearsal import plan

PROMPT = [5, 17, 200, 3]
LAST = f"{LAYER}.mlp.down_proj"
# A direct reload would keep the old values of a shard that is left out.
LAYERWISE = {"VLLM_RELOAD_MODE": "layerwise"}
ON_A_CARD = plan.LIMITS | {
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 64,
}


class Run:
    def __init__(self, folder, **arguments):
        from vllm import LLM

        extension = "tests.guard.trainer.Extension"
        self.folder = str(folder)
        self.llm = LLM(self.folder, worker_extension_cls=extension, **arguments)

    def call(self, method, **choice):
        self.llm.collective_rpc(method, args=(self.folder,), kwargs=choice)

    def generate(self):
        from vllm import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=NEW_TOKENS, logprobs=5, ignore_eos=True
        )
        prompts = 2 * [{"prompt_token_ids": PROMPT}]
        return [
            r.outputs[0] for r in self.llm.generate(prompts, greedy, use_tqdm=False)
        ]

    def assert_refuses(self, *parts):
        for output in self.generate():
            assert (output.finish_reason, list(output.token_ids)) == ("error", [])
            says(output.stop_reason, "weights are not ready", *parts)

    def assert_is_right(self):
        output, _ = self.generate()
        rows = [{token: p.logprob for token, p in r.items()} for r in output.logprobs]
        assert_agrees(self.folder, PROMPT, list(output.token_ids), rows, 0.03)


def start_on_a_card(folder, **arguments):
    from tools.rehearsal.mock import interpreter

    with interpreter.starting_up():
        return Run(folder, **ON_A_CARD | arguments)


def fill_a_dummy(run):
    assert [output.finish_reason for output in run.generate()] == ["length", "length"]
    run.call("receive", without=LAST)
    run.assert_refuses("still hold dummy values (1)", LAST)
    run.assert_refuses(LAST)
    run.call("receive", only=LAST)
    run.assert_is_right()
    run.call("reload_some", without="1.self_attn.k_proj")
    run.assert_refuses("a reload left", "(lacks shard k)")
    run.call("reload_some")
    run.assert_is_right()


def on_the_cpu(folder):
    fill_a_dummy(Run(folder, load_format="dummy", **SMALL))


def test_the_cpu_engine_waits_for_a_whole_update(warm_cpu, dense):
    warm_cpu.call(on_the_cpu, dense, environment=LAYERWISE)


def in_two_stages(folder):
    run = start_on_a_card(
        folder, load_format="dummy", pipeline_parallel_size=2, enable_sleep_mode=True
    )
    fill_a_dummy(run)
    run.llm.sleep(level=2)
    run.llm.wake_up()
    run.assert_refuses("level-2 sleep discarded")


def test_workers_in_other_processes_are_asked(v100, dense):
    cards = replace(plan.NEARLY_FULL, count=2)
    assert (
        v100.run(in_two_stages, dense, cards=cards, environment=LAYERWISE).problems
        == []
    )


def sleep_and_wake(folder):
    run = start_on_a_card(
        folder, enable_sleep_mode=True, sleep_preserve_parameter_names=["lm_head.*"]
    )
    run.llm.sleep(level=1)
    run.llm.wake_up()
    run.assert_is_right()

    run.llm.sleep(level=2)
    run.llm.wake_up()
    run.assert_refuses("level-2 sleep discarded", "reload_weights")
    run.llm.collective_rpc("reload_weights")
    run.assert_is_right()

    # As verl does it. The head is preserved, and so need not be sent.
    run.llm.sleep(level=2)
    run.llm.wake_up(["weights"])
    run.call("receive", only="model.", without=LAST)
    run.llm.wake_up(["kv_cache"])
    run.assert_refuses("discarded (1)", LAST)
    run.call("receive", only=LAST)
    run.assert_is_right()

    # Parameters written with no loader at all.
    model = run.llm.llm_engine.model_executor.driver_worker.get_model()
    saved = {name: p.detach().clone() for name, p in model.named_parameters()}
    run.llm.sleep(level=2)
    run.llm.wake_up()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(saved[name])
    run.assert_is_right()


def sleep_unguarded(folder):
    off = {"longtail": {"check_updates": False}}
    run = start_on_a_card(folder, enable_sleep_mode=True, additional_config=off)
    run.llm.sleep(level=2)
    run.llm.wake_up()
    assert [output.finish_reason for output in run.generate()] == ["length", "length"]
    with pytest.raises(AssertionError):
        run.assert_is_right()


def transfer(folder):
    import tests.guard.trainer  # noqa: F401  (it registers the backend)

    config = {"backend": "file"}
    run = start_on_a_card(folder, load_format="dummy", weight_transfer_config=config)
    rpc = run.llm.collective_rpc

    rpc("start_weight_update")
    rpc("update_weights", args=({"folder": run.folder, "without": LAST},))
    run.assert_refuses("has not finished")
    rpc("finish_weight_update")
    run.assert_refuses("still hold dummy values (1)", LAST)

    rpc("start_weight_update")
    for choice in ({"without": LAST}, {"only": LAST}):
        rpc("update_weights", args=({"folder": run.folder, **choice},))
    rpc("finish_weight_update")
    run.assert_is_right()


@pytest.mark.parametrize("scenario", [sleep_and_wake, sleep_unguarded, transfer])
def test_the_gpu_worker(v100, dense, scenario):
    record = v100.run(
        scenario, dense, cards=plan.NEARLY_FULL, environment=plan.ONE_PROCESS
    )
    assert record.problems == []
