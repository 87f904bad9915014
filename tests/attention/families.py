"""Models with heads of 512 or latent attention, and what their rehearsals share."""

from tools.rehearsal import plan
from tools.rehearsal.families import LLAMA, Family

_TEXT = {name: value for name, value in LLAMA.config.items() if name != "head_dim"} | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
# Both layers are dense, so that no rounding sends a token to another expert.
_LATENT = _TEXT | {"first_k_dense_replace": 2, "q_lora_rank": 128}

DEEPSEEK_V2_LITE = Family("DeepSeek", "deepseek_v2", _LATENT | {"q_lora_rank": None})
DEEPSEEK_V3 = Family("DeepSeek V3", "deepseek_v3", _LATENT)
# Its class insists on experts, so every token goes to both.
_EXPERTS = {
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
}
GLM_FLASH = Family("GLM-4.7-Flash", "glm4_moe_lite", _LATENT | _EXPERTS)

EAGER = {"enforce_eager": True}
# A step holds two of `long_turns`' prompts, or one and most of another.
LONG_STEPS = {"max_num_batched_tokens": 260}
OURS = {"longtail::latent_attention", "longtail::varlen_attention"}
TRITONS = {"_fwd_grouped_kernel_stage1", "latent_prefill_kernel"}


def _answer(*arguments):
    # Only the mocked machine may import the engine.
    from tests.attention.rehearsed import answer

    answer(*arguments)


def rehearse(machine, family, *features, recipe=None, failed=(), **flags):
    """Hold the answers to transformers. Return the record."""
    arguments = plan.SMALL | flags
    cards = plan.Scenario("", arguments, {}).cards
    call = _answer, family, arguments, features, recipe, failed
    record = machine.run(*call, cards=cards, environment=plan.ONE_PROCESS)
    assert not record.problems, "\n".join(record.problems)
    return record


def _answer_as_gemma4(failed):
    from tests.attention.rehearsed import fail_in_the_check
    from tools.rehearsal.sweep import trial

    fail_in_the_check(failed)
    trial.run("Gemma4ForCausalLM", {}, {})


def rehearse_gemma4(machine, failed=()):
    record = machine.run(_answer_as_gemma4, failed, environment=plan.ONE_PROCESS)
    assert not record.problems, "\n".join(record.problems)
    return record


def latent_kernels(record):
    return (record.names("op") | record.names("launch")) & (OURS | TRITONS)


def check_twins(dtype, head_sizes=(), latent=None):
    from tests.attention import rehearsed
    from vllm.longtail.tuning.check.catalogue import Needs
    from vllm.longtail.tuning.check.upstream_cases import LatentSizes

    sizes = latent and LatentSizes(*latent)
    return rehearsed.check_twins(Needs(dtype, head_sizes, False, latent=sizes))
