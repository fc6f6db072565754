"""The first code to run in the sandbox: it applies the limits, and then runs the program.

It is passed to Python as text, so it imports nothing of ours. Its arguments are two file
descriptors and a size: the job is that many bytes of the first, and the second is for reports.
The warden closes both, so a program cannot open them again through /proc.
"""

import marshal
import os
import resource
import site
import sys
from types import ModuleType


def main() -> None:
    given, reports, size = map(int, sys.argv[1:])
    del sys.argv[1:]
    job = marshal.loads(os.read(given, size))
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    if job["user"]:  # root is exempt from the limit on processes
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    if sys.platform == "linux":
        warden = ModuleType("warden")
        exec(job["warden"], vars(warden))
        warden.fork_program(**job["watched"], private=(given, reports))
    sys.path += job["packages"]
    site.setquit()
    for name, code in job["modules"]:
        module = sys.modules[name] = ModuleType(name)
        exec(code, vars(module))
    if job["modules"]:
        module.main(given, reports)
    else:
        os.write(reports, b"started\n")
        os.close(given)
        os.close(reports)
        run_program(job["source"])


def run_program(source: str) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        exec(compile(source, "<program>", "exec"), vars(module))
    except Exception as error:
        import traceback  # only here, as it is slow to import

        own_frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(error.with_traceback(own_frames))
        sys.exit(1)


if __name__ == "__main__":
    main()
