"""The Python client."""

from opmatrix.api.admin import Admin
from opmatrix.api.fixes import Fixes
from opmatrix.api.jobs import Jobs
from opmatrix.api.transfers import Transfers
from opmatrix.api.triage import Triage


class Client(Fixes, Jobs, Transfers, Triage, Admin):
    """Talks to the service at `url` or OPMATRIX_URL. With neither, it opens the embedded store.

    A refusal is an `OpmatrixError`, with the same message either way.
    """
