"""The first code to run in the sandbox: it applies the limits, and then runs the program.

It is passed to Python as text, so it imports nothing of ours. Its job is JSON at the start of
standard input, and the rest of that input is the program's.
"""

import json
import os
import resource
import site
import sys
import traceback
from types import ModuleType


def main() -> None:
    job = json.loads(os.read(0, int(sys.argv.pop())))  # unbuffered, to leave the program its input
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    if job["user"]:  # root is exempt from the limit on processes
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    sys.path += job["packages"]
    site.setquit()
    module = sys.modules["__main__"] = sys.modules["program"] = ModuleType("__main__")
    for name, source in job["parts"]:
        module.__name__ = name
        try:
            exec(compile(source, "<program>", "exec"), vars(module))
        except Exception as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            traceback.print_exception(error.with_traceback(own_frames))
            sys.exit(1)
    print(job["receipt"], end="")


if __name__ == "__main__":
    main()
