import pytest

from tests.checkpoint.engines import PROMPT, on_engine, start
from tests.checkpoint.exports import TEMPLATE, edit
from tools.rehearsal.tokenizer import TOKEN_IDS, make_tokenizer
from vllm.longtail.checkpoint.end_of_turn import missing_end_of_turn

EOS = TOKEN_IDS["<eos>"]


def turns(each, closing=""):
    return f"{{% for m in messages %}}{each}{{% endfor %}}{closing}"


@pytest.mark.parametrize(
    ("template", "marker"),
    [
        (TEMPLATE, None),
        (TEMPLATE.replace("<eos>", "</img>"), "</img>"),
        (TEMPLATE.replace("<eos>", " </img>"), "</img>"),
        # As Phi-3's, whose EOS follows only the last turn.
        (turns("{{ m.content }}</img>\n", "<eos>"), "</img>"),
        # As GLM's, in which the next role ends a turn.
        (turns("<img>{{ m.content }}"), "<img>"),
        # As gpt-oss's, whose other marker ends a message and not the turn.
        (turns("{{ m.content }}{{ '<eos>' if loop.last else '</img>' }}"), None),
        # As Command R's, which closes its answer before its turn.
        (turns("{{ m.content }}</img><eos>"), None),
        (turns("{{ m.role }}: {{ m.content }}\n\n"), None),
        ("{{ raise_exception('for reranking') }}", None),
        (None, None),
    ],
)
def test_the_marker(template, marker):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    assert missing_end_of_turn(tokenizer, [EOS]) == marker


def tokens_generated(llm, only):
    from vllm import SamplingParams

    request = SamplingParams(max_tokens=4, logit_bias={TOKEN_IDS[only]: 100})
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, request)
    return len(output.outputs[0].token_ids)


def test_an_engine_in_the_callers_process_stops_at_every_end(warm_cpu, copy_of):
    folder = copy_of()
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<eos>", "</img>"))
    edit(folder, "generation_config.json", eos_token_id=[EOS, TOKEN_IDS["<video>"]])
    with warm_cpu.fork() as fork:
        fork.call(start, folder, skip_tokenizer_init=False)
        counts = {
            token: fork.call(on_engine, tokens_generated, token)
            for token in ("<eos>", "<video>", "</img>", "<img>")
        }
    assert counts == {"<eos>": 1, "<video>": 1, "</img>": 1, "<img>": 4}
