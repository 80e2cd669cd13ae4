"""Running a program that opens ports where nothing can reach it, and it can reach nothing."""

import shutil
import subprocess

_OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def isolation():
    """The start of a command that runs with only a loopback interface; empty where the system does not allow it."""
    allowed = shutil.which("unshare") and subprocess.run([*_OWN_NETWORK, "true"], capture_output=True).returncode == 0
    return _OWN_NETWORK if allowed else []
