"""File systems whose locks are useless, made by replacing libc's flock."""

import subprocess

_BODIES = {"no-op": "return 0;", "unsupported": "errno = ENOSYS; return -1;"}
KINDS = list(_BODIES)


def useless_flock(folder, kind):
    """The variables under which every `flock` succeeds, or every one fails."""
    source = f"#include <errno.h>\nint flock(int fd, int operation) {{ {_BODIES[kind]} }}"
    library = folder / "flock.so"
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source.encode(), check=True)
    return {"LD_PRELOAD": library}
