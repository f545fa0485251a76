"""Keys for a broker, which cannot take a message back.

Every publish under a key is a *version* of that key, and its message carries the version's name. A *ledger*
beside the broker remembers which versions still count. When a message is due, its worker asks the ledger,
and drops the message if its version was withdrawn.

    publish(key=7)    begin v1, store the message, commit v1     v1 counts
    publish(key=7)    begin v2, store the message, commit v2     v2 counts, and v1 is withdrawn
    cancel(key=7)     cancel                                     both are withdrawn

`begin` puts the version in line, so no clocks are compared. Only `commit` withdraws the earlier ones, so a
crash in between leaves two messages, never none.

`rules.py` says what each record does to a key's state, as a pure function. `keys.py` turns the client's calls
into records. The servers only store: Redis and SQL keep each key's state (`stores.py`), and RabbitMQ keeps
the records in a stream, which every reader replays (`rabbitmq/keys/`).
"""
