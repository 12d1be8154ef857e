"""The plugin's protobuf definitions match Pulumi's own descriptors."""

from importlib import resources

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_tools import protoc
from pulumi.runtime.proto import engine_pb2, provider_pb2

from lab.project import PROJECT_ROOT


@pytest.fixture(scope="module")
def provider_descriptor(tmp_path_factory):
    descriptor_set_path = tmp_path_factory.mktemp("proto") / "set"
    includes = [
        f"-I{PROJECT_ROOT / 'crates/pulumi-provider/proto'}",
        f"-I{resources.files('grpc_tools') / '_proto'}",
    ]
    arguments = [
        "protoc",
        *includes,
        "--include_imports",
        f"-o{descriptor_set_path}",
        "pulumi.proto",
    ]
    assert protoc.main(arguments) == 0
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set_path.read_bytes()).file:
        pool.Add(file)
    return pool.FindFileByName("pulumi.proto")


def walk_messages(messages):
    for message in messages:
        yield message
        yield from walk_messages(message.nested_types)


def get_wire_format(field):
    named_type = field.message_type or field.enum_type
    return field.number, field.type, field.is_repeated, named_type and named_type.full_name


def test_fields_and_enums_match_pulumi_descriptors(provider_descriptor):
    upstream_pool = provider_pb2.DESCRIPTOR.pool
    messages = list(walk_messages(provider_descriptor.message_types_by_name.values()))
    enums = [
        *provider_descriptor.enum_types_by_name.values(),
        *(e for m in messages for e in m.enum_types),
    ]
    assert len(messages) > 20
    assert len(enums) > 3
    for message in messages:
        expected = upstream_pool.FindMessageTypeByName(message.full_name).fields_by_name
        for field in message.fields:
            assert get_wire_format(field) == get_wire_format(expected[field.name]), field.full_name
    for enum in enums:
        enum_pair = (enum, upstream_pool.FindEnumTypeByName(enum.full_name))
        actual, expected = ({value.name: value.number for value in e.values} for e in enum_pair)
        assert actual == expected


def test_methods_match_pulumi_descriptors(provider_descriptor):
    def get_signature(method):
        types = (method.input_type.full_name, method.output_type.full_name)
        return method.full_name, types, method.client_streaming, method.server_streaming

    for name, module in [("ResourceProvider", provider_pb2), ("Engine", engine_pb2)]:
        expected = module.DESCRIPTOR.services_by_name[name].methods
        actual = {
            get_signature(method) for method in provider_descriptor.services_by_name[name].methods
        }
        assert actual
        assert actual <= {get_signature(method) for method in expected}
