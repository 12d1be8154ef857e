"""Message fragments that tests assert to be absent.

Each one is also asserted to be present, so rewording its message fails a test.
"""

# Asserted to be present in domain/test_domain_power_state.py.
FORCED_OFF_WARNING = "was forced off"

# Asserted to be present in domain/test_domain_live.py.
LIVE_CHANGE_REJECTED = "did not accept"
DISK_UNPLUG = "removing the disk"

# The Pulumi CLI's severity label. Asserted to be present in domain/test_disk_drift.py.
WARNING_LABEL = "warning"
REQUEST_SPAN = "request{method="
"""Starts the span of each line in the debug log."""
