"""A URL or a server that is set up wrongly."""

from urllib.parse import urlsplit

import pytest

from mqdelay import Client, ConfigurationError


@pytest.mark.parametrize("key", [None, "7"])
@pytest.mark.targets("rabbitmq-4.3", "postgres", "redis", "sqlite", "rocketmq")
async def test_a_wrong_set_up_is_a_configuration_error_at_publish(site, target, key):
    parts = urlsplit(site.url)
    wrong = {
        "sqlite": "sqlite:////no/such/folder/messages.db",
        "rocketmq": site.url.replace("namespace=", "namespace=never"),
    }.get(target.name) or parts._replace(netloc=f"nobody:wrong@{parts.hostname}:{parts.port}").geturl()
    mq = Client(wrong)
    site.push_async_callback(mq.close)
    with pytest.raises(ConfigurationError):
        await mq.publish("order", 1, key=key)
