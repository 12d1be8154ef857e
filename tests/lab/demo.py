"""`make demo`: boots a guest with an example program on an isolated hypervisor, and destroys it."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from .examples import create_example_stack
from .http_server import HttpServer
from .hypervisor import Hypervisor


def main() -> None:
    with TemporaryDirectory() as directory, Hypervisor() as hypervisor, HttpServer() as server:
        stack = create_example_stack("python", Path(directory), hypervisor, server)
        print("Running `pulumi up` on examples/python, with a private hypervisor...", flush=True)
        print(stack.run_up())

        ip = stack.get_outputs()["ip"]
        print(f"The guest at {ip} answers:")
        print(json.dumps(hypervisor.get_guest_report(ip), indent=2))

        print("\nRunning `pulumi destroy`...", flush=True)
        print(stack.run_destroy())


if __name__ == "__main__":
    main()
