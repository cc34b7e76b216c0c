"""What one job needs of this host, so that `opmatrix run` starts no more than that."""

import math
import socket
from collections.abc import Sequence

from opmatrix_core import spelling
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.jobs import JobRequest
from opmatrix_core.opinfo_names import COMPILED_ONLY, NAMES
from opmatrix_core.planning import GUESS
from opmatrix_core.selectors import Selector
from opmatrix_core.tasks import Offer
from opmatrix_kernels import backends as installed
from opmatrix_worker import sizing
from opmatrix_worker.devices import CPU, Device

# Runners are forked side by side on cores of their own, so one more pays for this little work.
WORTH_SECONDS = 0.15


def spelt(request: JobRequest) -> JobRequest:
    """Refuses a typo before any runner has started. Ops have to wait for the runners' offers."""
    if request.host not in ("", here := socket.gethostname()):
        raise _absent(f"the name {request.host}", [here])
    backends = [spelling.backend(name, installed.modules()) for name in request.backends]
    if not backends:  # a suite's ops start with its name
        plugged = installed.modules().keys() - set(spelling.BACKENDS)
        backends = sorted(plugged.intersection(op.partition(".")[0] for op in request.ops))
        if backends and not all(op.partition(".")[0] in plugged for op in request.ops):
            backends.append(spelling.DEFAULT_BACKEND)
    named = [spelling.find_ops(op, NAMES | COMPILED_ONLY) for op in request.ops]
    if not backends and all(found and COMPILED_ONLY.issuperset(found) for found in named):
        backends = ["compile"]
    names = {
        "dtypes": [spelling.dtype(name) for name in request.dtypes],
        "archs": [spelling.arch(name) for name in request.archs],
        "cuda": [spelling.cuda(name) for name in request.cuda],
        "backends": backends or ([] if request.targets else [spelling.DEFAULT_BACKEND]),
    }
    return request.model_copy(update=names)


def devices(request: JobRequest, cards: Sequence[Device]) -> list[Device]:
    """The cards if there are any, or else the CPU, unless the request names its archs."""
    present = [*cards, CPU]
    if not request.archs:
        return present if request.targets else list(cards) or [CPU]
    missing = set(request.archs) - {device.arch for device in present}
    if not missing:
        return [device for device in present if device.arch in request.archs]
    if request.backends != [spelling.DEFAULT_BACKEND]:
        return present  # a backend may compile for an arch, or run its PTX on another
    raise _absent(", ".join(sorted(missing)), [device.arch for device in present])


def runners(request: JobRequest, devices: Sequence[Device]) -> dict[Device, int]:
    """No more than the job can keep busy, on the emptiest cards of each arch."""
    ops = sum(max(1, len(spelling.find_ops(op, NAMES))) for op in request.ops)
    wanted = math.ceil(ops * len(request.dtypes) * min(1, GUESS[request.depth] / WORTH_SECONDS))
    by_arch: dict[str, list[Device]] = {}
    for device in sorted(devices, key=lambda device: -device.free_bytes):
        by_arch.setdefault(device.arch, []).append(device)
    used = {arch: alike[:wanted] for arch, alike in by_arch.items()}
    room = sizing.runners([device for alike in used.values() for device in alike])
    return {
        device: min(count, math.ceil(wanted / len(used[device.arch])))
        for device, count in room.items()
    }


def pinned(request: JobRequest, offers: Sequence[Offer]) -> JobRequest:
    """The request for exactly the targets here that can serve it, so that it waits for no other."""
    selector = Selector.of(request)
    admitted = [offer for offer in offers if selector.admits(offer.target)]
    if unmet := selector.unmet([offer.target for offer in admitted]):
        raise _absent(str(unmet[0]), [str(offer.target) for offer in offers[:4]])
    known = {op for offer in admitted for op in offer.ops}
    ops = {op for text in request.ops for op in spelling.ops(text, known)}
    targets = [offer.target for offer in admitted if not ops.isdisjoint(offer.ops)]
    if unmet := selector.unmet(targets):
        raise _absent(f"those ops on {unmet[0]}", [str(target) for target in targets[:4]])
    return request.model_copy(update={"targets": sorted(target.key for target in targets)})


def _absent(what: str, present: Sequence[str]) -> OpmatrixError:
    return OpmatrixError(
        f"Nothing on this machine has {what}. It has: {', '.join(dict.fromkeys(present))}."
        " To wait for a worker elsewhere, use `opmatrix submit`."
    )
