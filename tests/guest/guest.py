"""Run commands on cgroup v2, in a Debian guest under QEMU with no network. CONTRIBUTING.md describes its use.

With no command, it runs the host tests as root and as an ordinary user, and fails if one is skipped.

The guest has five disks: its system (changes are dropped), this interpreter with its packages (read-only), a fresh
ext4 scratch disk that brings the checkout in, a blank one for swap, and a raw one that carries results out in a tar.
"""

import argparse
import hashlib
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from sim.system.scratch import lock_directory

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
CACHE = CHECKOUT / "out/guest"
PACKAGES = "linux-image-amd64,systemd-sysv,libpam-systemd,dbus,dbus-user-session,login,dmsetup,btrfs-progs"
TESTS = (
    "python -m pytest -q --color=no --junitxml=$RESULTS/tests.xml tests/sim/test_host_cgroup.py "
    "tests/sim/test_host_confine.py tests/sim/test_host_disk.py tests/guest/check_session.py "
    '$([ "$USER" = root ] && echo tests/guest/check_root.py || echo tests/guest/check_user.py)'
)


class GuestError(Exception):
    """The guest could not be built or run."""


def find_tool(name, package):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if found is None:
        raise GuestError(f"{name} is missing: apt-get install {package}")
    return found


def run_command(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=CHECKOUT).stdout


def create_blank_disk(path, size_gib):
    with path.open("wb") as file:
        file.truncate(size_gib * 2**30)
    return path


def create_ext4_disk(path, directory, size_gib):
    mke2fs = find_tool("mke2fs", "e2fsprogs")
    run_command(mke2fs, "-q", "-t", "ext4", "-b", "4096", "-d", directory, create_blank_disk(path, size_gib))
    return path


def build_cached(kind, recipe, build):
    """Return the directory that `build` fills. It is built again when the text of `recipe` changes."""
    directory = CACHE / f"{kind}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with lock_directory(CACHE):
        if not directory.exists():
            print(f"guest: building {directory.relative_to(CHECKOUT)}", flush=True)
            for outdated in CACHE.glob(f"{kind}-*"):
                shutil.rmtree(outdated)
            partial = CACHE / f"{kind}-partial"
            partial.mkdir()
            build(partial)
            partial.rename(directory)
    return directory


def get_debian_sources():
    """Return the host's Debian release, and its apt sources for that release."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    fields = "$(ORIGIN)|$(REPO_URI)|$(CODENAME)"
    targets = (line.split("|") for line in run_command("apt-get", "indextargets", "--format", fields).splitlines())
    suites = (release, f"{release}-updates", f"{release}-security")
    sources = {f"deb {uri} {suite} main" for origin, uri, suite in targets if origin == "Debian" and suite in suites}
    if not sources:
        raise GuestError("apt lists no Debian mirror for this release: use a Debian host, and run apt-get update")
    return release, sorted(sources)


def build_system(directory):
    if os.geteuid() != 0:
        raise GuestError("building the image needs root: run this once with sudo, and chown out/guest to yourself")
    release, sources = get_debian_sources()
    root = directory / "root"
    customize = shlex.join(["sh", str(HERE / "customize.sh")])
    options = ["--variant=minbase", f"--include={PACKAGES}", f'--customize-hook={customize} "$1"']
    run_command(find_tool("mmdebstrap", "mmdebstrap"), "--quiet", *options, release, root, *sources)
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(max(root.glob(f"boot/{name}-*")), directory / name)
    create_ext4_disk(directory / "disk", root, 4)
    shutil.rmtree(root)


def copy_interpreter(prefix):
    """Copy this Python, with the shared libraries that it and its standard library load, apart from glibc's own."""
    executable, standard_library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    ignored = shutil.ignore_patterns("site-packages", "dist-packages", "test")
    shutil.copytree(standard_library, prefix / "lib" / standard_library.name, ignore=ignored)
    packages = prefix / "lib" / standard_library.name / "site-packages"
    shutil.copytree(sysconfig.get_path("purelib"), packages, ignore=shutil.ignore_patterns("_editable*.pth"))
    (prefix / "bin").mkdir()
    shutil.copy(executable, prefix / "bin/python")
    listing = run_command("ldd", executable, *standard_library.glob("lib-dynload/*.so"))
    for name, path in set(re.findall(r"(\S+) => (/\S+)", listing)):
        if not re.match(r"lib(c|m|dl|rt|util|pthread)\.so", name):
            shutil.copy(path, prefix / "lib" / name)


def build_python_disk(directory):
    copy_interpreter(directory / "python")
    create_ext4_disk(directory / "disk", directory / "python", 16)
    shutil.rmtree(directory / "python")


def get_python_disk():
    distributions = sorted(path.name for path in Path(sysconfig.get_path("purelib")).glob("*.dist-info"))
    return build_cached("python", " ".join([sys.version, *distributions]), build_python_disk) / "disk"


def create_scratch_disk(directory, options):
    """Pack the checkout as it is now, without what git ignores, and the job for boot.sh."""
    stage = directory / "stage"
    for name in run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (CHECKOUT / name).is_file():
            (stage / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, stage / "source" / name)
    (stage / "input").mkdir()
    for path in options.input:
        (shutil.copytree if path.is_dir() else shutil.copy2)(path, stage / "input" / path.name)
    for name, text in {"accounts": " ".join(options.accounts), "setup": options.setup, "job": options.command}.items():
        (stage / name).write_text(text + "\n")
    shutil.copy(HERE / "boot.sh", stage)
    return create_ext4_disk(directory / "scratch", stage, 16)


def boot_guest(system, disks, options):
    kernel_line = f"root=/dev/vda rw console=ttyS0 panic=-1 mitigations=off {options.kernel_args}"
    command = [find_tool("qemu-system-x86_64", "qemu-system-x86")]
    command += ["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"]
    # With no AVX2: under QEMU's emulation of it, numpy's sort crashes in a gather instruction.
    command += ["-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", str(options.memory_mib)]
    command += ["-kernel", system / "vmlinuz", "-initrd", system / "initrd.img", "-append", kernel_line]
    command += ["-serial", f"file:{options.results / 'console.log'}", "-serial", "stdio", "-device", "virtio-rng-pci"]
    for name, (path, mode) in disks.items():
        file = str(path).replace(",", ",,")
        command += ["-drive", f"if=none,id={name},format=raw,file={file},{mode}"]
        command += ["-device", f"virtio-blk-pci,drive={name},serial={name}"]
    try:
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=options.timeout_s)
    except subprocess.TimeoutExpired:
        raise GuestError(f"still running after {options.timeout_s} s: see {options.results}/console.log") from None


def run_guest(options):
    """Boot once, and return each account's exit status."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise GuestError("the guest runs this interpreter, so it needs an x86-64 Linux host")
    CACHE.mkdir(parents=True, exist_ok=True)
    options.results.mkdir(parents=True, exist_ok=True)
    system = build_cached("system", PACKAGES + (HERE / "customize.sh").read_text(), build_system)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="boot-") as name:
        directory = Path(name)
        disks = {
            "system": (system / "disk", "snapshot=on"),
            "python": (get_python_disk(), "readonly=on"),
            "scratch": (create_scratch_disk(directory, options), "cache=unsafe"),
            "swap": (create_blank_disk(directory / "swap", 2), "cache=unsafe"),
            "results": (create_blank_disk(directory / "results", 16), "cache=unsafe"),
        }
        boot_guest(system, disks, options)
        with tarfile.open(directory / "results") as results:
            if not {f"./{account}/status" for account in options.accounts} <= set(results.getnames()):
                raise GuestError(f"the command did not run to its end: see {options.results}/console.log")
            results.extractall(options.results)
    return {account: int((options.results / account / "status").read_text()) for account in options.accounts}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("command", nargs="?", default=TESTS, help="a shell command, run in a copy of the checkout")
    add("--as", dest="accounts", action="append", choices=["root", "user"], help="who logs in (default: both in turn)")
    add("--setup", default="", help="a shell command that root runs first; $SPARE is a blank 2 GiB disk")
    add("--input", type=Path, action="append", default=[], help="a file or directory to copy into $INPUT")
    add("--results", type=Path, default=CACHE / "results", help="where each account's $RESULTS directory comes back")
    add("--kernel-args", default="", help="more words for the kernel's command line")
    add("--memory-mib", type=int, default=1024)
    add("--timeout-s", type=int, default=3600)
    options = parser.parse_args()
    options.accounts = options.accounts or ["root", "user"]
    return options


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that QEMU and its disks go too
    options = parse_options()
    try:
        statuses = run_guest(options)
    except (GuestError, OSError, subprocess.CalledProcessError) as error:
        return f"guest: {error}"
    except KeyboardInterrupt:
        return "guest: interrupted"
    for account, status in statuses.items():
        print(f"guest: exit status {status} as {account}; results are in {options.results / account}")
        report = options.results / account / "tests.xml"
        if options.command == TESTS and status == 0 and ElementTree.parse(report).find(".//skipped") is not None:
            return f"guest: tests were skipped as {account}"
    return max(statuses.values())


if __name__ == "__main__":
    sys.exit(main())
