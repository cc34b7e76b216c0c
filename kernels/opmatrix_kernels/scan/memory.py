"""How much memory a scan may take."""

import torch

_HOST = 1 << 29
_CARD = 1 << 33


class Memory:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._usable: dict[torch.device, int] = {}

    def __call__(self, device: torch.device) -> int:
        """Returns the bytes that may be taken on the device at this moment."""
        if self._limit or device.type != "cuda":
            return self._limit or _HOST
        if device not in self._usable:  # asking the driver takes as long as many calls
            free = torch.cuda.mem_get_info(device)[0]
            self._usable[device] = free + torch.cuda.memory_reserved(device)
        return min(_CARD, (self._usable[device] - torch.cuda.memory_allocated(device)) // 2)

    def forget(self) -> None:
        """Other processes take and give back a card's memory too."""
        self._usable.clear()
