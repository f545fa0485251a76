import secrets
from contextlib import contextmanager

from tests.targets import Target, with_options


class Memory(Target):
    crosses_processes = False

    def __init__(self, name, **options):
        self.name, self.options = name, options

    @contextmanager
    def fresh_url(self, server, tmp_path, topics, groups):
        yield with_options("memory://", namespace=f"t{secrets.token_hex(4)}", **self.options)


TARGETS = [Memory("memory"), Memory("wheel", timer="wheel")]
