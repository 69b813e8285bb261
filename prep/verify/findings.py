"""What a verification has to say."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


class BadFileError(Exception):
    """Ends the checks of one file."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)
        self.name, self.fault = name, fault


@dataclass
class Findings:
    faults: dict[str, str] = field(default_factory=dict)
    """The first thing that is wrong with each bad file, by its name."""
    warnings: list[str] = field(default_factory=list)
    coverage: dict[str, str] = field(default_factory=dict)
    """For each check that cannot always be made, how far it went."""

    def blame(self, name: str, fault: str) -> None:
        self.faults.setdefault(name, fault)

    @contextmanager
    def noting_fault(self) -> Iterator[None]:
        try:
            yield
        except BadFileError as error:
            self.blame(error.name, error.fault)

    def add(self, other: "Findings") -> None:
        self.faults = other.faults | self.faults
        self.warnings += other.warnings
        self.coverage |= other.coverage
