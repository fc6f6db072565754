"""The program's parent process. It enforces the limits that Linux has only for single processes.

It also ends all of the program's processes when the first one exits, or when nobody reads its
output any more, as after we were killed. It runs in the sandbox for every program, so it imports
nothing of ours and nothing slow.
"""

# ruff: noqa: PTH109, PTH116, PTH123, PTH208
import _signal as signal  # type: ignore[import-not-found]  # `signal` is slow to import
import ctypes
import os
import select
import struct

# Its exit status. The program's own is reduced to the first two.
FINISHED, FAILED, TOO_MUCH_MEMORY, TOO_MANY_PROCESSES = 0, 1, 70, 71
_POLL_SECONDS = 0.02
_INODE_BYTES = 1024  # the kernel's memory for an empty file
_SET_PDEATHSIG, _SET_DUMPABLE, _SET_SECCOMP, _SET_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 4, 22, 36, 38
# System calls that hold memory where it cannot be counted: memfd_create, shmget, semget, msgget,
# mount, fsopen, io_uring_setup and memfd_secret. Each machine also has its AUDIT_ARCH number.
_HIDE_MEMORY = {
    "x86_64": (0xC000003E, (319, 29, 64, 68, 165, 430, 425, 447)),
    "aarch64": (0xC00000B7, (279, 194, 190, 186, 40, 430, 425, 447)),
}


def fork_program(memory: int, processes: int, sandboxed: bool, private: tuple[int, ...]) -> None:
    """Only the program's process returns, and only it keeps the `private` file descriptors."""
    _prctl(_SET_SUBREAPER, 1)  # so that a process stays our descendant when its parent exits
    _prctl(_SET_DUMPABLE, not sandboxed)  # the program may not inspect this process
    usage, folder = _Usage(sandboxed), os.getcwd()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    if not (program := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        os.setpgid(0, 0)
        _prctl(_SET_DUMPABLE, 1)
        _prctl(_SET_PDEATHSIG, signal.SIGKILL)
        return _forbid_hidden_memory()
    status = FAILED
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for descriptor in private:
            os.close(descriptor)
        status = _watch(program, usage, memory, processes)
    finally:
        _end_all(program, usage)
        if _is_abandoned() and not sandboxed:
            __import__("shutil").rmtree(folder, ignore_errors=True)
        os._exit(status)


def _watch(program: int, usage: "_Usage", memory: int, processes: int) -> int:
    while not _is_abandoned():
        signal.sigtimedwait([signal.SIGCHLD], _POLL_SECONDS)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == program:
                return FAILED if ended[1] else FINISHED
        usage.update()
        if usage.threads() > processes:
            return TOO_MANY_PROCESSES
        if usage.exceeds(memory):
            return TOO_MUCH_MEMORY
    return FAILED


def _is_abandoned() -> bool:
    """Whether the pipe of our standard output has lost its reader."""
    pipe = select.poll()
    pipe.register(1, 0)
    return bool(pipe.poll(0))


def _end_all(program: int, usage: "_Usage") -> None:
    _kill(-program)
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                usage.update()
                for process in usage.processes:
                    _kill(process)
                signal.sigtimedwait([signal.SIGCHLD], _POLL_SECONDS)
    except ChildProcessError:  # none is left
        pass


def _kill(process: int) -> None:
    try:  # noqa: SIM105
        os.kill(process, signal.SIGKILL)
    except OSError:
        pass


class _Usage:
    """What the program's processes and files take, by /proc and the file systems' own counts."""

    def __init__(self, sandboxed: bool) -> None:
        self.sandboxed = sandboxed
        self.processes: dict[int, dict[bytes, int]] = {}  # each one's status
        self.older: set[int] = set()  # those that the update before the last one found
        self.strangers: set[int] = set()
        folders = filter(os.path.isdir, (".", "/tmp", "/dev/shm"))
        by_device = {os.stat(folder).st_dev: folder for folder in folders}
        self.least_used = {folder: _used(folder) for folder in by_device.values()}

    def update(self) -> None:
        running = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self.strangers &= running
        found = {process: _fields(process, "status") for process in running - self.strangers}
        self.older, self.processes, parents = set(self.processes), {}, {os.getpid()}
        while parents:
            parents = {pid for pid, status in found.items() if status.get(b"PPid") in parents}
            self.processes |= {process: found.pop(process) for process in parents}
        # One whose parent has just exited may be ours, and will have a new parent next time.
        known = {0, *self.strangers}
        while new := {pid for pid, status in found.items() if status.get(b"PPid") in known} - known:
            known |= new
        self.strangers = known

    def threads(self) -> int:
        return sum(status[b"Threads"] for status in self.processes.values())

    def exceeds(self, memory: int) -> bool:
        """A new process is left out once, since it has its parent's memory until it calls exec."""
        resident = {
            process: _bytes(status, b"RssAnon", b"RssShmem", b"VmSwap")
            for process, status in self.processes.items()
            if process in self.older
        }
        room = memory - self._files()
        if sum(resident.values()) <= room:
            return False
        # This slower count divides each page among the processes that share it.
        shares = (
            _bytes(_fields(process, "smaps_rollup"), b"Pss_Anon", b"Pss_Shmem", b"SwapPss") or whole
            for process, whole in resident.items()
        )
        return sum(shares) > room

    def _files(self) -> int:
        """Without a sandbox others use these folders too, so only what the program wrote counts."""
        grown = 0
        for folder, least in self.least_used.items():
            self.least_used[folder] = min(least, used := _used(folder))
            grown += max(used - least, 0)
        if self.sandboxed:
            return grown
        writers = (os.getpid(), *self.processes)  # a parent's count takes in those that have exited
        return min(grown, sum(_fields(process, "io").get(b"wchar", 0) for process in writers))


def _used(folder: str) -> int:
    disk = os.statvfs(folder)
    blocks, files = disk.f_blocks - disk.f_bfree, disk.f_files - disk.f_ffree
    return blocks * disk.f_frsize + files * _INODE_BYTES


def _fields(process: int, name: str) -> dict[bytes, int]:
    """The numbers in one of a process's files. There are none if it has exited, or hides them."""
    try:
        with open(f"/proc/{process}/{name}", "rb") as file:
            lines = [line.split() for line in file]
    except OSError:
        return {}
    return {words[0][:-1]: int(words[1]) for words in lines if words[1:] and words[1].isdigit()}


def _bytes(fields: dict[bytes, int], *names: bytes) -> int:
    return 1024 * sum(fields.get(name, 0) for name in names)


def _forbid_hidden_memory() -> None:
    """Install a seccomp filter under which those calls fail, as if the kernel lacked them."""
    if os.uname().machine not in _HIDE_MEMORY:
        return
    architecture, calls = _HIDE_MEMORY[os.uname().machine]
    load, if_equal, if_at_least, answer, allow, no_such_call = 32, 21, 53, 6, 0x7FFF0000, 0x50026
    # Each is an operation, how many to skip if it is true and if it is false, and its operand.
    steps = [
        (load, 0, 0, 4),  # the architecture, since another one numbers its calls differently
        (if_equal, 0, len(calls) + 3, architecture),
        (load, 0, 0, 0),  # the call
        (if_at_least, len(calls) + 1, 0, 2**30),  # one of the x32 interface
        *((if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)),
        (answer, 0, 0, allow),
        (answer, 0, 0, no_such_call),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl(_SET_NO_NEW_PRIVS, 1)
    _prctl(_SET_SECCOMP, 2, ctypes.addressof(header))


def _prctl(option: int, first: int, second: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl {option} fails")
