"""Runs jobs through users' code, and stores what comes out.

    scheduler -> runner -> attempts -> executor or workers/ -> calls
                   |          `-> writer -> store
                   `-> jobs, lease

A call of the engine is one `Options` and a `Plan` for each experiment. A new run, a resume, a
re-scoring, a reuse and a dry run differ only in their plans.
"""
