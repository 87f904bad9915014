"""The checkpoints and flags that these tests share."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.quant.checkpoints import write_quantized
from tests.quant.recipes import AWQ
from tests.support.servers import SMALL_CHAT_MODEL

OUR_ATTENTION = ("--dtype=float16", "--attention-backend=VOLTA")
OUR_MATMUL = ("--dtype=float16", "--linear-backend=volta")
# SmolVLM would enlarge the picture to nine tiles.
ONE_TILE = '--mm-processor-kwargs={"do_image_splitting": false}'


def save_smollm2_awq(folder, **changes):
    source = folder / "source"
    model = AutoModelForCausalLM.from_pretrained(SMALL_CHAT_MODEL, **changes)
    model.save_pretrained(source)
    AutoTokenizer.from_pretrained(SMALL_CHAT_MODEL).save_pretrained(source)
    return write_quantized(source, AWQ(64), folder).quantized
