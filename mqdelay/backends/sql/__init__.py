"""Messages in a table. `sqlite` and `postgres` each add a connection and a few words of dialect.

`tables.py` defines the tables. Times are milliseconds since the epoch. In format 2 they hold:

    messages   A row for each waiting message. Once it is due, a row for each group's copy
    inboxes    Each topic's groups. `since_ms` is written as 0 and never read
    keys       For a broker: each key's `State.encode()`, until 400 days after its last change
    prefixes   For a broker: each cancel by prefix of the last 400 days, with its number in `version`
    controls   Each pause, throttle and lead, with its end. 10^15 is never, and no topic is the whole group
    schema     The format's version, and a random identity for the store

The columns of `messages` are:

    wake_ms           When it falls due, when its lease ends, or when it became a dead letter
    lease, handouts   The token of the latest claim, and the number of claims
    dead, withdrawn   1 for a dead letter, and for one whose key was later cancelled or replaced
    topic_key         The topic, a space and the key
    record            The message, as `leases/records.py` writes it

The first client to connect upgrades format 1 in one transaction. On PostgreSQL it leaves views named
`schema`, `entries` and `holds` where an older process would look. They hold only the version, which keeps
that process from making a second set of tables. They can be dropped once no older process is left.
"""
