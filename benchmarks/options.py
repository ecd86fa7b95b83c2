"""What the command line asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    threads: list[int]
    batches: list[int]
    only: str
    peers: list[str]
    device: str

    def selects(self, name: str) -> bool:
        return self.only.lower() in name.lower()
