"""`python -m tests.engine.distributed.rigged RANK FAULT bench ...` plants a fault in a benchmark.

The fault follows the second finished request.
The deadline is held off until then, so that a slow machine cannot trip it.
"""

import sys
from dataclasses import replace

from tests.engine.distributed import faults
from xrun.bench.run import BenchRun
from xrun.cli.main import main


def rig(rank, fault):
    from xrun.engine.distributed.mailboxes import polls_for
    from xrun.engine.distributed.rank_group import RankGroup

    drive, start = BenchRun.drive, RankGroup.__init__

    def start_without_deadline(rank_group, plan, *arguments):
        start(rank_group, replace(plan, step_timeout=0), *arguments)

    def rigged_drive(run, target, slots, advance):
        engine = target.loop.engine

        def advance_and_strike(amount):
            if len(run.completed) == 2:  # The warm-up has one request, since there is one slot.
                engine._ranks._plan = engine.plan
                group = engine.runner.program.group
                if group.mailboxes:
                    polls = polls_for(engine.runner.backend, 0, engine.plan.step_timeout)
                    mailboxes = replace(group.mailboxes, polls=polls)
                    engine.runner.program.group = replace(group, mailboxes=mailboxes)
                faults.plant(engine, rank, fault)

        drive(run, target, slots, advance_and_strike)

    BenchRun.drive, RankGroup.__init__ = rigged_drive, start_without_deadline


if __name__ == "__main__":
    rig(int(sys.argv.pop(1)), getattr(faults, sys.argv.pop(1)))
    sys.exit(main())
