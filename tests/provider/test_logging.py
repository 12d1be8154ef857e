"""The debug log: shown under `--debug` and `-v`, hidden otherwise, and free of secrets."""

import re

import pytest

from lab.messages import REQUEST_SPAN
from lab.programs import declare_resource, mark_secret

LOG_FLAGS = [("--debug",), ("-v=3", "--logtostderr")]
SECRET_TEXT = "hush"


def find_messages(output, method, resource_name):
    """What the log reports for the span of one request, without that of its child spans."""
    span = rf"{re.escape(REQUEST_SPAN)}{method} urn=[^\s}}]+::{resource_name}}}"
    # Under `-v`, a batch of lines can be one JSON string.
    return "\n".join(re.findall(rf"{span}: (.+)", output.replace("\\n", "\n")))


@pytest.mark.parametrize("flags", LOG_FLAGS, ids=" ".join)
def test_log_has_durations_and_errors_but_no_secrets(stack, hypervisor, flags):
    absent_host = (
        hypervisor.uri.replace("///", f"//me:{SECRET_TEXT}-password@localhost/") + "-absent"
    )
    stack.write_program(
        {
            "created": declare_resource("CloudInitDisk", userData=f"# {SECRET_TEXT}-data"),
            "failed": declare_resource(
                "Volume", cloneFrom=mark_secret(f"default/{SECRET_TEXT}-volume")
            ),
            "unreachable": declare_resource("Volume", size="1MiB", host=absent_host),
        }
    )
    output = stack.run_up("--continue-on-error", *flags, fails=True)

    for method, resource_name in ("Check", "created"), ("Create", "created"), ("Create", "failed"):
        assert re.search(r"duration=\d+\.\d+ms", find_messages(output, method, resource_name))
    assert "::created} > libvirt{operation=" in output
    assert "error=" not in find_messages(output, "Create", "created")
    assert re.search(r"error=.*\[secret\]", find_messages(output, "Create", "failed"))
    assert "error=" in find_messages(output, "Create", "unreachable")
    assert f"{SECRET_TEXT}-" not in output


def test_log_is_hidden_without_a_flag(stack):
    stack.write_program({"created": declare_resource("Volume", size="1MiB")})
    output = stack.start_up().wait_for_output(include_stderr=True)
    assert "2 created" in output
    assert REQUEST_SPAN not in output
