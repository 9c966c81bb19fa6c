"""The `script` workload of benchmarks/engine.py: build an `LLM`, and write its tokens to a file."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, options, output = sys.argv[1:]
    engine = LLM(model, **json.loads(options))

    def complete(**sampling: float) -> list[list[int]]:
        settings = SamplingParams(max_tokens=8, detokenize=False, **sampling)
        prompts = ({"prompt_token_ids": [*range(100, 100 + length)]} for length in (5, 300))
        answers = (engine.generate(prompt, settings, use_tqdm=False) for prompt in prompts)
        return [list(answer.outputs[0].token_ids) for (answer,) in answers]

    Path(output).write_text(json.dumps(complete(temperature=0)))
    complete(top_k=20, top_p=0.9)
