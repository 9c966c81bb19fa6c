"""Make a folder behave as a limited file system does, in every Python that a test starts."""

_SITE = """
import errno, os, sys, time
LIMITS, MOUNT = {limits!r}, {mount!r}

def refuse(number):
    raise OSError(number, os.strerror(number))

def audit(event, arguments):
    if not event.startswith(("os.", "open")):
        return
    paths = [os.fsdecode(a) for a in arguments[:2] if isinstance(a, (str, bytes, os.PathLike))]
    if event in ("os.rmdir", "os.remove") and arguments[1] not in (-1, None):
        paths = [os.path.join(os.readlink(f"/proc/self/fd/{{arguments[1]}}"), paths[0])]
    if event == "os.chmod" and isinstance(arguments[0], int):
        paths = [os.readlink(f"/proc/self/fd/{{arguments[0]}}")]
    inside = [path.startswith(MOUNT) for path in paths]
    if not any(inside):
        return
    if "no links" in LIMITS and event in ("os.symlink", "os.link") and inside[-1]:
        refuse(errno.EOPNOTSUPP)
    if "no modes or times" in LIMITS and event in ("os.chmod", "os.utime"):
        refuse(errno.EPERM)
    if "short names" in LIMITS and max(len(s) for p in paths for s in p.split("/")) > 143:
        refuse(errno.ENAMETOOLONG)
    if "no removal" in LIMITS and event in ("os.rmdir", "os.remove"):
        refuse(errno.EBUSY)
    if event == "os.rename" and not all(inside):
        refuse(errno.EXDEV)

sys.addaudithook(audit)
if skew := ("clock behind" in LIMITS) - ("clock ahead" in LIMITS):
    seconds, nanoseconds = time.time, time.time_ns
    time.time = lambda: seconds() + skew * 200_000
    time.time_ns = lambda: nanoseconds() + skew * 200_000 * 10**9
"""

LIMITS = ("no links", "no modes or times", "short names", "no removal", "clock behind")


def limited(mount, *limits):
    """Return the variables under which `mount` is a file system of its own with these limits."""
    (site := mount.with_name("site")).mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(_SITE.format(limits=limits, mount=str(mount)))
    (temp := mount.with_name("temp")).mkdir(exist_ok=True)
    return {"PYTHONPATH": site, "TMPDIR": temp}
