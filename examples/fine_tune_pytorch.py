"""Fine-tune a vision transformer from `transformers` to read handwritten digits.

It is an ordinary PyTorch loop. Only the call of `torch.compile` names strida.
Usage: python examples/fine_tune_pytorch.py    (or `make fine-tune`, which installs what it needs)
"""

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch.nn import functional
from transformers import AutoModelForImageClassification

MODEL = "facebook/dinov2-small"
STEPS, BATCH, TESTED, SIDE = 150, 16, 400, 56


def main() -> None:
    torch.manual_seed(0)
    data = load_digits()
    digits, labels = torch.tensor(data.images[:, None] / 8 - 1).float(), torch.tensor(data.target)
    pictures = functional.interpolate(digits, SIDE, mode="bilinear").repeat(1, 3, 1, 1)
    test, train = torch.randperm(len(labels)).tensor_split([TESTED])

    model = AutoModelForImageClassification.from_pretrained(MODEL, num_labels=10)
    model = torch.compile(model, backend="strida")
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-5, total_steps=STEPS)

    model.train()
    for _ in track(range(STEPS), "Fine-tuning"):
        batch = train[torch.randint(len(train), (BATCH,))]
        optimiser.zero_grad()
        model(pictures[batch], labels=labels[batch]).loss.backward()
        optimiser.step()
        schedule.step()

    model.eval()
    with torch.no_grad():
        logits = torch.cat([model(pictures[batch]).logits for batch in test.split(BATCH)])
    accuracy = (logits.argmax(1) == labels[test]).float().mean()
    print(f"{accuracy:.1%} of {TESTED} unseen digits are right")


if __name__ == "__main__":
    main()
