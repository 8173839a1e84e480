"""Runs jobs through users' code, and stores what comes out.

    plans -> jobs -> driver -> worker -> place -> calls
                                  `-> writer -> store

A new run, a resume, a re-scoring and a dry run differ only in their plan.
"""
