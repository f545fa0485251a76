"""The schema that is loaded at run time, against its source."""

import subprocess
import sys

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.support import ROOT

FOLDER = ROOT / "mqdelay/backends/rocketmq"


def test_the_compiled_schema_agrees_with_its_source(tmp_path):
    compiled = tmp_path / "schema.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{FOLDER}", f"-o{compiled}", "schema.proto"]
    subprocess.run(protoc, check=True)
    fresh, loaded = (FileDescriptorSet.FromString(p.read_bytes()) for p in [compiled, FOLDER / compiled.name])
    assert loaded == fresh, "run `make proto`"


def test_it_shares_a_process_with_another_definition_of_the_same_names():
    """Apache's client puts the same package and service in protobuf's default pool."""
    program = """if True:
        from google.protobuf import descriptor_pb2, descriptor_pool

        def define(message):
            file = descriptor_pb2.FileDescriptorProto(name=f"{message}.proto", package="apache.rocketmq.v2")
            file.message_type.add(name=message)
            descriptor_pool.Default().AddSerializedFile(file.SerializeToString())

        define("Resource")
        from mqdelay.backends.rocketmq.protocol import types_of
        define("Message")
        request, _ = types_of("QueryRoute")
        assert request(topic={"name": "t"}).SerializeToString() == bytes.fromhex("0a03120174")
    """
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
