"""How the time to check a tokenizer grows with the spare tokens that it renames."""

import json
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer

from vllm.longtail.tokenizer.check import check_model

from .tokenizer_load import GPT2, fetch, set_settings

# Gemma 3 has some 6,000 spare tokens, and a speech fine-tune renames them all.
USUAL = 6_000
# Of ten times the work. Quadratic growth would give about 100.
MOST_GROWTH = 15


def write_renamed(folder: Path, count: int) -> None:
    """GPT-2, with spare tokens in its vocabulary that its settings name anew."""
    path = fetch(GPT2, folder) / "tokenizer.json"
    pipeline = json.loads(Tokenizer.from_file(str(path)).to_str())
    vocabulary = pipeline["model"]["vocab"]
    ids = range(len(vocabulary), len(vocabulary) + count)
    vocabulary |= {f"<unused{index}>": index for index in ids}
    path.write_text(json.dumps(pipeline))
    renamed = {i: {"content": f"<sound_{i}>", "special": True} for i in ids}
    set_settings(folder, added_tokens_decoder=renamed)
    config = {"model_type": "gpt2", "vocab_size": ids.stop}
    (folder / "config.json").write_text(json.dumps(config))


def seconds_to_check(count: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        write_renamed(folder := Path(scratch, "model"), count)
        start = time.process_time()
        verdict = check_model(str(folder))
        if verdict.status != "repaired":
            sys.exit(f"error: the verdict is {verdict.status}: {verdict.reason}")
        return time.process_time() - start


def main() -> int:
    seconds_to_check(1)  # the first check imports transformers' classes
    usual, tenfold = map(seconds_to_check, (USUAL, 10 * USUAL))
    print(f"{USUAL} renamed tokens: {usual:.1f} s. {10 * USUAL}: {tenfold:.1f} s")
    return int(tenfold > MOST_GROWTH * usual)


if __name__ == "__main__":
    sys.exit(main())
