"""What a GPU would suffer in a call, as data and as a table."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen._core.printable import table

SECTOR_BYTES = 32


@dataclass(frozen=True)
class AccessProfile:
    """One access to global or shared memory in a kernel, summed over all the times that it ran."""

    kernel: str
    # The line of the user's program, as in "matmul.py:14".
    line: str
    # "read", "write" or "atomic".
    kind: str
    # "global" or "shared".
    scope: str
    tensor: str
    # The access as the loop program spells it.
    text: str
    # The most bytes that a thread moved at once.
    width: int = 0
    # How many times a warp made the access.
    requests: int = 0
    # What the threads asked for.
    bytes: int = 0
    # Sectors of global memory, or passes through the banks of shared memory.
    transactions: int = 0
    # The fewest that could have served the same requests.
    ideal_transactions: int = 0

    @property
    def excess_sectors(self) -> int:
        """Zero if the access is coalesced, or is to shared memory."""
        return self.transactions - self.ideal_transactions if self.scope == "global" else 0

    @property
    def bank_conflicts(self) -> int:
        """The passes through shared memory beyond the ideal."""
        return self.transactions - self.ideal_transactions if self.scope == "shared" else 0

    @property
    def trouble(self) -> str:
        """Such as "8x uncoalesced", or empty."""
        kind = "uncoalesced" if self.excess_sectors else "bank conflicts" if self.bank_conflicts else ""
        return kind and f"{self.transactions / self.ideal_transactions:.3g}x {kind}"


@dataclass(frozen=True, repr=False)
class Profile:
    """The accesses of a call, in the order in which each first ran. It prints as a table."""

    accesses: tuple[AccessProfile, ...]

    @property
    def global_bytes(self) -> int:
        """What global memory moved, in whole sectors, if no cache helped."""
        return SECTOR_BYTES * sum(access.transactions for access in self.accesses if access.scope == "global")

    @property
    def excess_sectors(self) -> int:
        """The sectors of global memory that coalesced accesses would not have moved."""
        return sum(access.excess_sectors for access in self.accesses)

    @property
    def bank_conflicts(self) -> int:
        """The passes through shared memory beyond the ideal."""
        return sum(access.bank_conflicts for access in self.accesses)

    def __repr__(self) -> str:
        heading, *rows = table([_HEADINGS, *map(_cells, self.accesses)], _ALIGNMENTS).split("\n", len(self.accesses))
        lines, kernel = [f"  {heading}"], None
        for access, row in zip(self.accesses, rows, strict=True):
            if access.kernel != kernel:
                lines.append(f"{(kernel := access.kernel)}:")
            lines.append(f"  {row}")
        totals = f"{self.excess_sectors:,} excess sectors, {self.bank_conflicts:,} bank conflicts"
        return "\n".join([*lines, f"{self.global_bytes:,} bytes of global memory moved, {totals}"])


_HEADINGS = ("line", "scope", "kind", "width", "bytes", "requests", "transactions", "ideal", "trouble", "access")
_ALIGNMENTS = "<<<>>>>><<"


def _cells(access: AccessProfile) -> tuple[str, ...]:
    counts = (access.width, access.bytes, access.requests, access.transactions, access.ideal_transactions)
    return (access.line, access.scope, access.kind, *(f"{count:,}" for count in counts), access.trouble, access.text)
