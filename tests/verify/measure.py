"""Print the figures behind the tolerances of `vllm verify`, on real weights.

python -m tests.verify.measure [CASE ...]
"""

import sys
import tempfile
from pathlib import Path

from tests.support.servers import SMALL_CHAT_MODEL
from tests.verify.models import OUR_ATTENTION, OUR_MATMUL, save_smollm2_awq
from tests.verify.recordings import judge, record

FAULTS = ("dropped_norm", "wrong_rope_base", "swapped_projections")
CASES = {
    "float16": (SMALL_CHAT_MODEL, OUR_ATTENTION, FAULTS),
    "bfloat16": (SMALL_CHAT_MODEL, ["--dtype=bfloat16"], FAULTS),
    "4-bit": (None, OUR_MATMUL, ()),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        model, flags, faults = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            model = model or save_smollm2_awq(Path(folder))
            found = record(model, *flags, faults=faults)
            for name, transcript in {
                "healthy": found.transcript,
                **found.planted,
            }.items():
                verdict = judge(transcript)
                print(f"{case}, {name}: {verdict.status}: {verdict.reason}")
                for each in verdict.differences:
                    print(
                        f"  {each.prompt}: {each.mean:.2g}, at most {each.largest:.2g}"
                    )
