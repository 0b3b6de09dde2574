"""Trains a small neural network, saves when Hostler warns it, and resumes where it stopped.

    hostler submit --gpus 1 --preemptible --signal USR1@30s -- python3 resumable_training.py

It needs only Python, and computes on the CPU. With PyTorch the same three parts stay: a handler
that sets a flag, a loop that saves between two steps, and a start that loads the checkpoint.
"""

import argparse
import json
import math
import os
import random
import signal
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType

UNITS = 16
RATE = 0.01
REPORT_EVERY = 20_000


@dataclass
class State:
    """All that a later run needs. The network has one hidden layer, and learns the sine."""

    step: int
    weights: list[float]
    biases: list[float]
    outputs: list[float]

    def hidden(self, x: float) -> list[float]:
        return [
            math.tanh(w * x + b) for w, b in zip(self.weights, self.biases, strict=True)
        ]

    def error(self, x: float) -> float:
        return sum(
            v * h for v, h in zip(self.outputs, self.hidden(x), strict=True)
        ) - math.sin(x)

    def loss(self) -> float:
        return sum(self.error(x / 10) ** 2 for x in range(-30, 31)) / 61

    def train(self) -> None:
        # The step chooses the sample, so a resumed run sees the same data as an unbroken one.
        x = random.Random(self.step).uniform(-3, 3)
        change = RATE * self.error(x)
        for unit, h in enumerate(self.hidden(x)):
            inner = change * self.outputs[unit] * (1 - h * h)
            self.outputs[unit] -= change * h
            self.weights[unit] -= inner * x
            self.biases[unit] -= inner
        self.step += 1


def load(checkpoint: Path) -> State:
    if checkpoint.exists():
        return State(**json.loads(checkpoint.read_text()))
    source = random.Random(0)
    weights, biases, outputs = (
        [source.gauss(0, 0.5) for _ in range(UNITS)] for _ in range(3)
    )
    return State(0, weights, biases, outputs)


def save(state: State, checkpoint: Path) -> None:
    # If the grace time runs out halfway, the last checkpoint is still whole.
    draft = checkpoint.with_name(checkpoint.name + ".new")
    with draft.open("w") as file:
        json.dump(asdict(state), file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(checkpoint)


def main() -> int:
    stopping = False

    def stop_soon(_signal: int, _frame: FrameType | None) -> None:
        # Saving here could catch the weights in the middle of a step.
        nonlocal stopping
        stopping = True

    signal.signal(signal.SIGUSR1, stop_soon)
    signal.signal(signal.SIGTERM, stop_soon)

    parser = argparse.ArgumentParser(
        description="Train a small network, and resume if stopped."
    )
    parser.add_argument("--steps", type=int, default=2_000_000)
    # A submitted job keeps its id when it is preempted, and each job of an array has its own.
    job = os.environ.get("HOSTLER_JOB_ID", "run")
    parser.add_argument(
        "--checkpoint", type=Path, default=Path(f"checkpoint-{job}.json")
    )
    flags = parser.parse_args()

    state = load(flags.checkpoint)
    restarts = os.environ.get("HOSTLER_RESTART_COUNT", "0")
    print(f"starting at step {state.step}, after {restarts} restarts", flush=True)
    while state.step < flags.steps and not stopping:
        state.train()
        if state.step % REPORT_EVERY == 0:
            print(f"step {state.step}: loss {state.loss():.6f}", flush=True)
    save(state, flags.checkpoint)
    if state.step < flags.steps:
        print(f"saved at step {state.step}")
        return os.EX_TEMPFAIL
    print(f"finished at step {state.step} with loss {state.loss()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
