"""A stored history costs what it would cost in a body, however small the request that names it."""

from weakref import WeakKeyDictionary

from starlette.requests import Request

from xrun.fields import Object
from xrun.protocols.reading import Fields
from xrun.protocols.responses.store import MOST_RECALLED_BYTES, ResponseStore, Turn
from xrun.serve.bodies import MOST_VALUES, Budget, count_values, size_class
from xrun.serve.limits import may_name_images
from xrun.serve.service import Service

_VALUE_BYTES = 100  # once it is parsed
_BUDGET_BYTES = 2 * (MOST_RECALLED_BYTES + MOST_VALUES * _VALUE_BYTES)  # of each size class
# Each server's store, and the budgets of the histories that are not small.
_STORES = WeakKeyDictionary[Service, tuple[ResponseStore, dict[int, Budget]]]()


async def recall(service: Service, http: Request, body: Object) -> tuple[Turn, list[Fields]]:
    """The turn of a request to Responses, and its whole history."""
    if service not in _STORES:
        _STORES[service] = ResponseStore(), {size: Budget(_BUDGET_BYTES) for size in (1, 2)}
    store, budgets = _STORES[service]
    turn, load = await service.in_threadpool(Turn, store, body), service.workers.load
    if size := size_class(turn.recalled_bytes):
        load.size = max(load.size, size)
        values = await service.in_threadpool(lambda: count_values(b"".join(turn.recalled)))
        await budgets[size].hold(turn.recalled_bytes + values * _VALUE_BYTES, http.state.cleanup)
    items = await service.in_threadpool(turn.items)
    if turn.recalled and service.defaults.fetch_images:
        history = [each.values for each in items]
        if await service.in_threadpool(may_name_images, history):
            load.kind = "download"
    return turn, items
