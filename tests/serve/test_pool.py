"""The order in which the router's pool loads and unloads, on processes that are only recorded."""

import asyncio
from types import SimpleNamespace

import pytest

from xrun.errors import ModelError
from xrun.options import EngineOptions
from xrun.serve import pool
from xrun.serve.options import ServerOptions
from xrun.serve.pool import ModelPool
from xrun.serve.process import NO_ROOM, ServerSpec

CAPACITY = 10


class World:
    """A model's name gives its device and size: "a4" takes 4 of device x, and "A4" of device y."""

    def __init__(self, idle_s=1000, **server):
        self.running, self.loads = {}, []
        self._server, self._idle_s = ServerOptions(**server), idle_s
        self.frozen = set()
        self.pool = ModelPool(
            self.spec("default0"), lambda line: None, lambda _: asyncio.sleep(0), self.probe
        )

    async def probe(self, instance):
        return instance.spec.name not in self.frozen

    def spec(self, name):
        options = {"engine": EngineOptions(step_timeout=0.05), "server": self._server}
        return ServerSpec(name=name, keep_alive_s=self._idle_s, **options)

    def start(self, entry, lock, spec):
        name, error = spec.name, None
        device, size = "xy"[name.isupper()], int(name[1:])
        if size > spec.router.room.get(device, CAPACITY):
            error = ModelError("Too large.", code=NO_ROOM if device in spec.router.room else None)
        else:
            self.running[name] = device, size
            self.loads.append(name)
            assert sum(x for on, x in self.running.values() if on == device) <= CAPACITY
        record = {"capacity": {device: CAPACITY}, "sizes": {device: size}, "messages": []}
        return SimpleNamespace(
            poll=lambda: (record | {"ready": not error}, error),
            end=lambda: error or self.running.pop(name, None),
            child=SimpleNamespace(poll=lambda: None if name in self.running else -9),
        )

    async def ask(self, *names, until=None):
        for name in names:
            async with self.pool.using(self.spec(name)):
                await (until.wait() if until else asyncio.sleep(0.002))
                assert name in self.running, "An open answer was cut."


@pytest.fixture
def run(monkeypatch):
    def start(story, **options):
        async def tell():
            world = World(**options)
            monkeypatch.setattr(pool, "ModelProcess", world.start)
            async with asyncio.timeout(60):
                await story(world)
            return world

        world = asyncio.run(tell())
        assert not world.running  # The models end with the event loop.
        return world.loads

    monkeypatch.setattr(pool, "claim_new_entry", lambda: (None, -1))
    monkeypatch.setattr(pool, "POLL_S", 0.001)
    monkeypatch.setattr(pool, "_PROBE_S", 0.001)
    return start


def test_the_least_recently_used_makes_room_on_the_same_device(run):
    async def story(world):
        await world.ask("Z9", "a4", "b4", "a4", "c4")
        assert set(world.running) == {"Z9", "a4", "c4"}
        await world.ask("d9")
        assert set(world.running) == {"Z9", "d9"}

    assert run(story) == ["Z9", "a4", "b4", "c4", "d9"]


def test_models_max_caps_models_that_would_fit(run):
    async def story(world):
        await world.ask("a1", "b1", "a1", "c1")
        assert set(world.running) == {"a1", "c1"}

    run(story, models_max=2)


def test_an_idle_model_goes_before_a_busy_one(run):
    async def story(world):
        busy = asyncio.create_task(world.ask("a4", until=(done := asyncio.Event())))
        await asyncio.sleep(0)
        await world.ask("b4", "c4")
        done.set()
        await busy
        assert set(world.running) == {"a4", "c4"}

    run(story)


def test_a_model_that_is_always_busy_starves_no_other(run):
    async def story(world):
        async def keep_busy():
            while True:
                await world.ask("a9")

        clients = [asyncio.create_task(keep_busy()) for _ in range(4)]
        await asyncio.sleep(0.05)
        await asyncio.gather(world.ask("b9"), world.ask("c9"), world.ask("b9"))
        await world.ask("a9")
        assert not any(each.done() for each in clients)
        for each in clients:
            each.cancel()

    assert run(story) == ["a9", "b9", "c9", "a9"]


def test_a_model_whose_clients_have_left_the_queue_is_not_loaded(run):
    async def story(world):
        busy = asyncio.create_task(world.ask("a9", until=(done := asyncio.Event())))
        patient, hasty = (asyncio.create_task(world.ask(name)) for name in ("b9", "c9"))
        await asyncio.sleep(0.05)
        hasty.cancel()
        done.set()
        await asyncio.gather(busy, patient)
        await world.ask("b9")

    assert run(story) == ["a9", "b9"]


def test_a_failed_load_holds_up_no_other(run):
    async def story(world):
        failed, _ = await asyncio.gather(world.ask("a11"), world.ask("b1"), return_exceptions=True)
        assert isinstance(failed, ModelError)

    assert run(story) == ["b1"]


def test_an_idle_model_is_unloaded_but_not_during_an_answer(run):
    async def story(world):
        asyncio.get_running_loop().call_later(0.1, (done := asyncio.Event()).set)
        await world.ask("a1", until=done)
        while world.running:
            await asyncio.sleep(0.01)
        await world.ask("a1")

    assert run(story, idle_s=0.02) == ["a1", "a1"]


def test_a_frozen_model_is_ended_and_a_slow_one_is_not(run):
    async def story(world):
        async with world.pool.using(world.spec("a6")):
            waiting = asyncio.create_task(world.ask("b6"))
            await asyncio.sleep(0.2)
            assert set(world.running) == {"a6"}
            world.frozen.add("a6")
            await waiting

    assert run(story) == ["a6", "b6"]


def test_no_model_loads_for_a_client_that_left_while_room_was_made(run):
    async def story(world):
        async with world.pool.using(world.spec("a1")):
            leaving = asyncio.create_task(world.ask("b1"))
            await asyncio.sleep(0.02)
            leaving.cancel()
        await world.ask("c1")

    assert run(story, models_max=1) == ["a1", "c1"]
