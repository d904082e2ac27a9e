"""The answer to a yes-or-no question about a loss or a table of choices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """`evidence` is the witness of a no, or the extent of a yes. `holds` is None where the question has no meaning."""

    holds: bool | None
    evidence: str

    @classmethod
    def unless(cls, witness: str | None, extent: str) -> "Verdict":
        return cls(True, extent) if witness is None else cls(False, witness)

    @property
    def answer(self) -> str:
        return {True: "yes", False: "no", None: "n/a"}[self.holds]

    def __bool__(self) -> bool:
        return bool(self.holds)

    def __str__(self) -> str:
        return f"{self.answer}: {self.evidence}"
