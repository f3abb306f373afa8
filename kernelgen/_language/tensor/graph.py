"""OLD"""

from typing import Any

from kernelgen._language.tensor import producers
from kernelgen._language.tensor.tensor import producer_of


def host_variables(ops: Any) -> list[Any]:
    return producers.host_variables(map(producer_of, ops))
