"""Which kernels a piece of code launches on the card, by the names that torch.profiler prints.

Reading the profiler means waiting for the card, so one reading serves many calls. A marker kernel
stands between them, and the order of the launches tells whose each kernel is.
"""

from collections import defaultdict
from collections.abc import Hashable

from torch.autograd import profiler

from opmatrix_kernels.private import is_profiling, spin

_MARKER = "spin_kernel"  # what `spin` launches
_NOT_KERNELS = ("Memcpy", "Memset")


class Launches:
    """Call `read` last: it stops the profiler."""

    def __init__(self) -> None:
        self._profile: profiler.profile | None = None
        self._labels: list[Hashable] = []

    def mark(self, label: Hashable) -> None:
        """What is launched from here to the next mark belongs to `label`. None is nobody."""
        if not self._profile:
            if label is None or is_profiling():  # a process has one profiler
                return
            self._profile = profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
            self._profile.__enter__()
        elif label == self._labels[-1]:
            return
        self._labels.append(label)
        spin(0)

    def read(self) -> dict[Hashable, list[str]]:
        """The kernels of each label since the last reading, in order and without repeats."""
        profile, labels = self._profile, self._labels
        self._profile, self._labels = None, []
        if not profile:
            return {}
        profile.__exit__(None, None, None)
        assert profile.kineto_results
        events = [x for x in profile.kineto_results.events() if x.device_type().name == "CUDA"]
        events.sort(key=lambda event: event.correlation_id())
        return attributed([event.name() for event in events], labels)


def on(device: str) -> Launches | None:
    """A CPU shows no kernels."""
    return Launches() if device == "cuda" else None


def attributed(names: list[str], labels: list[Hashable]) -> dict[Hashable, list[str]]:
    """Nothing if the profiler has lost a marker: a wrong name is worse than none."""
    if sum(_MARKER in name for name in names) != len(labels):
        return {}
    found: dict[Hashable, dict[str, None]] = defaultdict(dict)
    label, waiting = None, iter(labels)
    for name in names:
        if _MARKER in name:
            label = next(waiting)
        elif label is not None and not name.startswith(_NOT_KERNELS):
            found[label][name] = None
    return {label: list(kernels) for label, kernels in found.items()}
