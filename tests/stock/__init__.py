"""Tests on a stock Debian 13 hypervisor in a VM. `make test-stock` runs them."""
