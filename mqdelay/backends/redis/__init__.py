"""`redis://` and `rediss://`: a sorted set on Redis, Valkey or a cluster of either.

Every name starts with `{namespace}:`, and goes on with one of these:

    meta             The format's version, a random identity for the store, and the last id
    schedule         A sorted set, ordered by the names of its members, as `store.lua` explains
    copies           For each id: its place in the schedule, its lease, its number of claims and its key
    records          For each id: the message, as `leases/records.py` writes it
    keyed            For each topic and key: the ids of its copies
    inboxes          For each topic: its groups
    controls:GROUP   The group's pauses, throttles and leads, as `controls.lua` explains
    alarm:TOPIC      The expiring key of `?wake=expiry`
    wake:DB          The channel on which publishers announce short delays

A broker with `?keys=` uses these:

    key:TOPIC KEY    The key's `State.encode()` and its member of `bydue`. It expires after 400 idle days
    bydue            Those keys in a sorted set, ordered by the names of its members: `topic time key`
    prefixes         A sorted set of `topic prefix` for each cancel by prefix, scored by its number
"""
