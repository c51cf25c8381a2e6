"""Answer many prompts on Ray Data, with one model in each actor.

    pip install "ray[data]"
    python examples/ray_batch.py MODEL prompts.txt replies/ --actors 4 --threads 2

Each line of the input is a prompt. The output folder gets JSON lines, in no fixed order. This
starts a local Ray, unless RAY_ADDRESS names a cluster; there, every node must see the paths.
On one machine, `nopal batch` does this job without Ray.
"""

import argparse
from pathlib import Path
from typing import Any

import ray

import nopal


class Answer:
    """Ray builds this once in each actor, so the weights are never sent between processes."""

    def __init__(self, model: str, threads: int, max_tokens: int) -> None:
        self.model = nopal.load(model, threads=threads)
        self.max_tokens = max_tokens

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        prompts = [str(text) for text in batch["text"]]
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        errors = [self.refusal(chat) for chat in chats]
        good = [chat for chat, error in zip(chats, errors, strict=True) if not error]
        # One call, so that the replies share each read of the weights.
        answers = iter(self.model.chat_batch(good, max_tokens=self.max_tokens, temperature=0))
        replies = [None if error else next(answers) for error in errors]
        return {
            "prompt": prompts,
            "reply": [reply.text if reply else "" for reply in replies],
            "finish_reason": [reply.finish_reason if reply else "error" for reply in replies],
            "error": errors,
        }

    def refusal(self, chat: list[dict[str, str]]) -> str:
        """One prompt that is too long must not end the job. An unread stream computes nothing."""
        try:
            self.model.chat(chat, stream=True).close()
        except nopal.InputError as error:
            return str(error)
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="in each actor")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=64, help="prompts in each call")
    options = parser.parse_args()
    model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    prompts = options.prompts.read_text(encoding="utf-8-sig").splitlines()
    with ray.init(include_dashboard=False):
        cores = ray.cluster_resources()["CPU"]
        if options.actors * options.threads > cores:  # or Ray would wait for them for ever
            parser.error(f"--actors times --threads is more than Ray's {cores:.0f} cores")
        rows = ray.data.from_items([{"text": prompt} for prompt in prompts if prompt.strip()])
        replies = rows.map_batches(
            Answer,
            batch_size=options.batch_size,
            fn_constructor_args=(model, options.threads, options.max_tokens),
            compute=ray.data.ActorPoolStrategy(size=options.actors),
            num_cpus=options.threads,
        )
        # The actors may hold every core, so the one writer reserves none.
        output = str(options.output.resolve())
        replies.write_json(output, concurrency=1, ray_remote_args={"num_cpus": 0})


if __name__ == "__main__":
    main()
