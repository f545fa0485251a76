"""Names, declarations, routes and message formats, as data. Nothing here does I/O.

docs/reference/formats.md has the queues and headers that users meet, and `mqdelay setup --print` gives
every argument. Each name starts with the namespace and a dot. The exchanges are:

    level.<level>             Routes by the level's header: a digit to its rung, `skip` on, `end` to `due`
    plugin                    Takes the levels' place under `?delay=plugin`
    due                       Routes by `mqdelay-to`: `topics`, or a queue's name without the namespace
    topics, unclaimed         Copies a message to each group, or else to the topic's unclaimed queue
    parked                    The alternate exchange of the levels, `due` and `unclaimed`
    dead, unreadable          Where the broker dead-letters what a client rejects
    keys, snapshots, ticks    Each routes by topic to the stream of the same name
    controls                  Routes to a group's `pauses` and `notices` queues
    keystore*                 Carry no messages. Their names record where the namespace keeps its keys
    drop.<exchange>           Under `unroutable=drop`, copies to `guard.<exchange>` and the queue `sink`
    guard.<exchange>          Feeds the user's exchange. While that is missing, messages go to `parked`
    kept.<exchange>           An alternate exchange for the user's, which takes only our messages
    alias.<group>:<topic>     Passes a renamed group's pending retries to its new name
    slot.<digest>.<number>    Carries no messages. It records which kind of key has a forwarder
    in.<from>                 Feeds the queue `stamp.<from>`, which notes the time, and then `bridge.<from>`

The queues are:

    out.<exchange>[:<kind>]   A forwarder. Under `unroutable=drop` it is `drop.`, or in 0.1.0 `out-or-drop.`
    outlet.<exchange>         Due messages that a bridge has yet to deliver
    pauses.<group>            A JSON object for each pause: `id`, `topic`, `end_ms` and `throttled`
    scratch.<random>          Made and deleted after a new queue, to force that queue's name to disk
    discard, sink             Keep nothing
    clock*                    Tell a bridge the broker's time

The headers are:

    mqdelay-late-since        When this attempt fell due, if a limit has stored it again
    mqdelay-interruptions     How many times in a row a worker died while holding it
    mqdelay-keep              `yes` on a message for a user's exchange, unless `unroutable=drop`
    mqdelay-release           On a message that a process delivered there: its number on that channel
"""
