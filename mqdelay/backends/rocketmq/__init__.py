"""`rocketmq://`: timer messages, through the gRPC port of a RocketMQ 5 proxy.

RocketMQ allows no dots in names, so `topology.py` makes each name from parts:

    namespace, topic                      A DELAY topic
    namespace, group, topic               A consumer group
    namespace, "dead", group, topic       A DELAY topic of dead letters
    namespace, "unfinished", group, topic An empty topic that exists until the group is fully set up

It joins them with `_`, replaces each `.` with `-`, removes any leading `-`, and cuts that to 43 characters.
Then it adds `_` and the first 16 hex digits of the SHA-256 of the original parts, joined with `/`.

A message's body is the payload. Its user property `mqdelay` is the JSON of `wire._Metadata`, where `group`
names the one group that a retry, a hop or a dead letter is for. If the payload is empty or the JSON is over
15 KiB, the property is `in-body`, and the body is the JSON, a newline and the payload. An id that is
printable ASCII with no space is also the RocketMQ key, for `mqadmin queryMsgByKey`.
"""
