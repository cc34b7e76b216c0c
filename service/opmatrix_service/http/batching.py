"""Requests of one kind that have waited together are served as a batch, in one transaction.

So a burst fills one thread, and each request costs less the busier the service is.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from starlette.concurrency import run_in_threadpool

from opmatrix_core.errors import Unavailable

Asked = TypeVar("Asked")
Answer = TypeVar("Answer")


class Batched(Generic[Asked, Answer]):
    def __init__(self, work: Callable[[list[Asked]], Sequence[Answer]], most: int = 48) -> None:
        """`work` answers up to `most` requests, or raises and does nothing for any."""
        self._work, self._most = work, most
        self._waiting: list[tuple[Asked, asyncio.Future[Answer]]] = []
        self._serving: asyncio.Task[None] | None = None

    async def __call__(self, asked: Asked) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append((asked, answer))
        if not self._serving or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await asyncio.shield(answer)

    async def _serve(self) -> None:
        while batch := self._waiting[: self._most]:
            del self._waiting[: self._most]
            await self._answer(batch)

    async def _answer(self, batch: list[tuple[Asked, asyncio.Future[Answer]]]) -> None:
        try:
            answers = await run_in_threadpool(self._work, [asked for asked, _ in batch])
        except Exception as error:
            for one in batch:
                if len(batch) == 1 or isinstance(error, Unavailable):
                    one[1].set_exception(error)
                else:  # only the request at fault may fail
                    await self._answer([one])
        else:
            for (_, future), answer in zip(batch, answers, strict=True):
                future.set_result(answer)
