"""bubblewrap's command line: what a sandboxed program can see."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from ray_rlhf.core.errors import InputError

PYTHON = str(Path(sys.executable).resolve())
PACKAGES = sorted({sysconfig.get_path(name) for name in ("purelib", "platlib")})
# Not all of /usr, since a container's project is often in /usr/src.
_SYSTEM = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/local/lib /etc/ld.so.cache"
_SCRATCH_BYTES = 2**26
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_PROFILE = "bwrap-userns-restrict"


def is_root() -> bool:
    """Whether this is the machine's own root, and not that of a user namespace."""
    users = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and users.exists() and int(users.read_text().split()[2]) == 2**32 - 1


def advice() -> str:
    """What to do when the sandbox does not start."""
    if sys.platform != "linux":
        return "It needs Linux; sandbox.enabled=false runs the model's code with no protection"
    if not shutil.which("bwrap"):
        return "Install it, as with `sudo apt install bubblewrap`"
    if _APPARMOR.exists() and _APPARMOR.read_text().strip() == "1" and not is_root():
        return (
            "Ubuntu lets only programs with an AppArmor profile create namespaces. Load the one "
            "for /usr/bin/bwrap, and put no other bwrap before that on your PATH:\n"
            "  sudo apt install bubblewrap apparmor-profiles\n"
            f"  sudo cp /usr/share/apparmor/extra-profiles/{_PROFILE} /etc/apparmor.d/\n"
            f"  sudo apparmor_parser -r /etc/apparmor.d/{_PROFILE}"
        )
    return (
        "It needs bubblewrap 0.7 or later, and the right to create namespaces, which a container "
        "lacks by default; see 'The sandbox' in docs/rewards.md"
    )


def command() -> list[str]:
    """It has no network, and sees only Python, the system's libraries and an empty /tmp."""
    if not (bwrap := shutil.which("bwrap")):
        raise InputError(f"model-written code runs in bubblewrap, which is missing. {advice()}")
    line = [bwrap, "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    line.append("--as-pid-1")  # the warden, which no process in the sandbox can then signal
    line += [f"--unshare-{kind}" for kind in ("net", "pid", "ipc", "uts", "cgroup-try")]
    if is_root():  # the bootstrap gives these up, as it becomes another user
        line += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        line.append("--unshare-user")
    line += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        line += ["--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", folder]
    visible = [*_SYSTEM.split(), str(Path(sys.base_prefix, "lib").resolve()), PYTHON, *PACKAGES]
    for path in visible:
        line += ["--dir", str(Path(path).parent), "--ro-bind-try", path, path]
    return [*line, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
