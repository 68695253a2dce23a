"""The job store. `database.Store` runs transactions, and each other module has those of one topic.

The SQL is written once, in what SQLite and PostgreSQL have in common. Write transactions run one at
a time over all replicas, so none of them has to reason about another.
"""
