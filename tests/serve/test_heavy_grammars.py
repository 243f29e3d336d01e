"""Schemas that are slow to compile hold none of the threads that other requests need."""

import asyncio
from functools import partial

from xrun.answer import bounded
from xrun.answer.schema import check_schema
from xrun.errors import UsageError
from xrun.serve.workers import Workers

LINKS = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}
CHAIN = {"$defs": LINKS | {"9000": {"type": "null"}}, "$ref": "#/$defs/0"}


def test_an_ordinary_schema_passes_any_number_of_heavy_ones():
    workers = Workers(lambda: False)

    async def check(schema):
        with workers.serving():
            await workers.run(partial(check_schema, schema))

    async def main():
        with bounded._full_quota:  # as if another were being compiled
            heavy = [asyncio.create_task(check(CHAIN)) for _ in range(8)]
            await asyncio.wait_for(asyncio.create_task(check({"const": "ordinary"})), 60)
        return await asyncio.gather(*heavy, return_exceptions=True)

    assert [type(error) for error in asyncio.run(main())] == [UsageError] * 8
    workers.close()
