from harness import RabbitMQ
from tests.targets import Target


class Ladder(Target):
    def __init__(self, version):
        self.name = self.server_key = f"rabbitmq-{version}"
        self.version = version

    def new_server(self):
        return RabbitMQ(self.version, quick_restarts=True)

    def fresh_url(self, server, tmp_path, topics, groups):
        return server.clean_url()


TARGETS = [Ladder("3.10"), Ladder("4.0"), Ladder("4.3")]
LADDERS = [target.name for target in TARGETS]
