"""Makes ft's own code see Windows or macOS. Python and the libraries, which have their own ports, see Linux."""

import builtins
import errno
import fcntl
import io
import os
import shutil
import sys
import types
from pathlib import Path

import psutil

# By Python's documentation, as prefixes of names.
LINUX_ONLY = {
    "os": (
        "sched_getaffinity",
        "sched_setaffinity",
        "posix_fadvise",
        "posix_fallocate",
        "POSIX_FADV_",
        "O_TMPFILE",
        "O_DIRECT",
        "O_NOATIME",
        "O_PATH",
        "fdatasync",
        "memfd_create",
        "copy_file_range",
        "pidfd_open",
        "pipe2",
        "getxattr",
        "setxattr",
    ),
    "mmap": ("MAP_POPULATE", "MADV_HUGEPAGE", "MADV_REMOVE"),
}
UNIX_ONLY = {
    "os": (
        "fork",
        "register_at_fork",
        "getuid",
        "geteuid",
        "getgid",
        "chown",
        "fchmod",
        "killpg",
        "setsid",
        "mkfifo",
        "pread",
        "pwrite",
        "sysconf",
        "statvfs",
        "uname",
        "nice",
        "lockf",
        "sync",
        "sched_",
        "O_NONBLOCK",
        "O_NOFOLLOW",
        "O_DIRECTORY",
        "O_CLOEXEC",
    ),
    "mmap": ("MADV_", "MAP_", "PROT_"),
    "signal": (
        "SIGHUP",
        "SIGKILL",
        "SIGALRM",
        "SIGPIPE",
        "SIGQUIT",
        "SIGUSR",
        "SIGCHLD",
        "SIGSTOP",
        "alarm",
        "setitimer",
        "pthread_",
    ),
}
UNIX_MODULES = ("fcntl", "resource", "pwd", "grp", "termios")
MAPS = Path("/proc/self/maps").open("rb", buffering=0)  # noqa: SIM115  (for the life of the process)


def called_by_ft():
    """Directly, or through the standard library."""
    frame = sys._getframe(1)
    while frame:
        name = frame.f_globals.get("__name__", "").partition(".")[0]
        if name.startswith("importlib") or (name not in sys.stdlib_module_names and name != __name__):
            return name.startswith("ft_")
        frame = frame.f_back
    return False


class Lacking(types.ModuleType):
    def __init__(self, module, prefixes=(), **changes):
        vars(self).update(changes, _module=module, _prefixes=prefixes)

    def __getattr__(self, name):
        if name.startswith(self._prefixes):
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r} on this system")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


class WindowsProcess(psutil.Process):
    def memory_info(self):
        resident = super().memory_info().rss
        return types.SimpleNamespace(rss=resident, peak_wset=resident)


def refuse_if_in_use(path):
    """Windows neither renames nor deletes a file that is open or mapped, or a folder that holds one."""
    path = os.fsdecode(Path(os.fsdecode(path)).absolute())
    MAPS.seek(0)  # psutil's memory_maps takes a hundred times as long.
    mapped = [os.fsdecode(line.split(maxsplit=5)[-1]) for line in MAPS.read().splitlines()]
    for used in (*(file.path for file in psutil.Process().open_files()), *mapped):
        if f"{used}/".startswith(f"{path}/"):
            raise PermissionError(errno.EACCES, f"{used} is being used", path)


def pretend(system):
    windows = system == "win32"
    real_import, real_open, real_fsync = builtins.__import__, io.open, os.fsync

    def fsync(descriptor):
        if windows and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Windows flushes only what is open for writing")
        real_fsync(descriptor)

    changes = {
        "sys": {"platform": system},
        "os": {"name": "nt" if windows else "posix", "fsync": fsync},
        "platform": {"libc_ver": lambda: ("", ""), "system": lambda: "Windows" if windows else "Darwin"},
        "psutil": {"Process": WindowsProcess} if windows else {},
        "mmap": {},
        "signal": {},
    }
    seen = {
        name: Lacking(real_import(name), LINUX_ONLY.get(name, ()) + UNIX_ONLY.get(name, ()) * windows, **own)
        for name, own in changes.items()
    }

    def importing(name, globals=None, *rest, **options):
        if (globals or {}).get("__name__", "").startswith("ft_"):
            if windows and name in UNIX_MODULES:
                raise ModuleNotFoundError(f"No module named {name!r}")
            if name in seen:
                return seen[name]
        return real_import(name, globals, *rest, **options)

    def opening(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **options):
        if windows and "b" not in mode and called_by_ft():
            encoding = "cp1252" if encoding in (None, "locale") else encoding
            newline = "\r\n" if newline is None and "r" not in mode else newline
        return real_open(file, mode, buffering, encoding, errors, newline, *rest, **options)

    def audit(event, arguments):
        watched = ("open", "os.remove", "os.rename", "os.symlink", "os.fork", "ctypes.dlopen")
        if event not in watched or not called_by_ft():
            return
        path = arguments[0] if arguments else None
        if event in ("os.fork", "ctypes.dlopen") or (windows and event == "os.symlink"):
            raise OSError(errno.ENOSYS, f"{event} is not to be had on this system")
        if event == "open" and not isinstance(path, int):
            if os.fsdecode(path).startswith(("/proc/", "/sys/")):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
            if (
                windows
                and Path(os.fsdecode(path)).is_dir()
                and sys._getframe(1).f_globals["__name__"].startswith("ft_")
            ):
                raise PermissionError(errno.EACCES, "Windows cannot open a folder", path)
        if windows and event in ("os.remove", "os.rename"):
            for each in arguments[: 1 + (event == "os.rename")]:
                refuse_if_in_use(each)

    if windows:  # As there, it then deletes by whole paths.
        shutil._use_fd_functions, shutil._rmtree_impl = False, shutil._rmtree_unsafe
    builtins.__import__ = importing
    builtins.open = io.open = opening
    sys.addaudithook(audit)
