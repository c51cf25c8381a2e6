"""Answer many prompts on Ray Data, with one model in each actor.

    pip install "ray[data]"
    python examples/ray_batch.py MODEL prompts.txt replies/ --actors 4 --threads 2

Each line of the input is a prompt. The output folder gets JSON lines, in no fixed order. This
starts a local Ray, unless RAY_ADDRESS names a cluster; there, every node must see the paths.
"""

import argparse
from pathlib import Path
from typing import Any

import ray

import nopal


class Answer:
    """Ray builds this once in each actor, so the weights are never sent between processes."""

    def __init__(self, model: str, threads: int, max_tokens: int) -> None:
        self.session = nopal.load(model, threads=threads).session()  # reuses shared prefixes
        self.max_tokens = max_tokens

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        result = {"prompt": row["text"], "reply": "", "finish_reason": "error", "error": ""}
        messages = [{"role": "user", "content": row["text"]}]
        try:
            reply = self.session.chat(messages, max_tokens=self.max_tokens, temperature=0)
        except nopal.InputError as error:  # one prompt that is too long must not end the job
            return result | {"error": str(error)}
        return result | {"reply": reply.text, "finish_reason": reply.finish_reason}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="in each actor")
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    prompts = options.prompts.read_text(encoding="utf-8-sig").splitlines()
    with ray.init(include_dashboard=False):
        cores = ray.cluster_resources()["CPU"]
        if options.actors * options.threads > cores:  # or Ray would wait for them for ever
            parser.error(f"--actors times --threads is more than Ray's {cores:.0f} cores")
        rows = ray.data.from_items([{"text": prompt} for prompt in prompts if prompt.strip()])
        replies = rows.map(
            Answer,
            fn_constructor_args=(model, options.threads, options.max_tokens),
            compute=ray.data.ActorPoolStrategy(size=options.actors),
            num_cpus=options.threads,
        )
        # The actors may hold every core, so the one writer reserves none.
        output = str(options.output.resolve())
        replies.write_json(output, concurrency=1, ray_remote_args={"num_cpus": 0})


if __name__ == "__main__":
    main()
