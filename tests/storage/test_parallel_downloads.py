"""Concurrent host-side downloads with a delayed first response."""

import time

import pytest

from lab import HttpServer
from lab.http_server import send_range_response
from lab.programs import MIB, deploy_program
from lab.volumes import declare_volume, generate_random_bytes


@pytest.mark.slow
def test_slow_download_starts_do_not_cause_keepalive_timeout(stack, hypervisor):
    hypervisor.stop_daemon()
    hypervisor.start_daemon(keepalive_interval=1, keepalive_count=2)
    image, delayed_paths = generate_random_bytes(MIB), set()

    def delay_first_response(request):
        if request.path not in delayed_paths:
            delayed_paths.add(request.path)
            time.sleep(8)
        send_range_response(request, image)

    with HttpServer(hypervisor) as server:
        urls = {name: server.add_handler(name, delay_first_response) for name in "abcdef"}
        deploy_program(
            stack, {n: declare_volume(n, source=url, download="host") for n, url in urls.items()}
        )
    assert hypervisor.list_objects()["volume"] == [f"default/{name}" for name in urls]
    stack.assert_clean()
