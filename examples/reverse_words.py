r"""A reward for a task that is not maths: say a list of words backwards.

python examples/reverse_words.py > words.jsonl
python train.py --data=words.jsonl --instruction="" --reward=examples/reverse_words.py:reward \
    --max_new_tokens=32 --prompts_per_step=4 --lr=5e-6 --max_steps=20 --out_dir=out/words
"""

import json
import random
import re
from typing import Any


def reward(response: str, problem: Any) -> float:
    """1 for the exact list. A near miss earns up to 0.4, which shapes the advantage but still counts as wrong."""
    wanted = problem.row["words"][::-1]
    said = re.findall(r"[a-z]+", response.lower())
    if said == wanted:
        return 1.0
    in_position = sum(word == other for word, other in zip(said, wanted, strict=False))
    return 0.4 * in_position / max(len(said), len(wanted))


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(200):
        words = rng.sample(["apple", "river", "stone", "cloud", "tiger", "lamp", "bread", "window", "green"], 3)
        print(json.dumps({"question": f"Say only these words, in reverse order: {' '.join(words)}", "words": words}))
