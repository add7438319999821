"""Fake machines: /sys, /dev and /proc trees, variables and installed packages."""

import os

from tpukit.runtime.host import Host

PCI_IDS = {
    "v2": ("0x0027", "0x004e"),
    "v3": ("0x0027", "0x004f"),
    "v4": ("0x005e", "0x0050"),
    "v5p": ("0x0062", "0x00ad"),
    "v5e": ("0x0063", "0x00af"),
    "v6e": ("0x006f", "0x00d1"),
    "7x": ("0x0076", "0x00f2"),
    "8t": ("0x007c", "0x0000"),
    "virtual disk": ("0x001f", "0x0058"),
}


class Machine:
    def __init__(self, root):
        self.root = root
        # Without a server of the test's own, the metadata address is a closed loopback port.
        self.environ = {"GCE_METADATA_HOST": "127.0.0.1:9"}
        self.user_id = root.stat().st_uid
        self.install("jax", "0.7.2", 'libtpu==0.0.23; extra == "tpu"')
        self.install("jaxlib", "0.7.2")

    def host(self):
        return Host(self.root, self.environ, self.user_id, (str(self.root / "site"),))

    def write(self, path, text=""):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def install(self, name, version, *requirements):
        lines = [f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        self.write(f"site/{name.replace('-', '_')}-0.dist-info/METADATA", "\n".join(lines))

    def add_tpus(self, chip, count, *, functions=1, libtpu="0.0.23"):
        for number in range(count):
            for function in range(functions):
                folder = f"/sys/bus/pci/devices/0000:00:{number + 4:02x}.{function}"
                self.write(f"{folder}/vendor", "0x1ae0\n")
                self.write(f"{folder}/device", PCI_IDS[chip][0] + "\n")
                ids = self.write(f"{folder}/subsystem_device", PCI_IDS[chip][1] + "\n")
                (ids.parent / "iommu_group").symlink_to(
                    f"../../../kernel/iommu_groups/{number + 10}"
                )
        if libtpu:
            self.install("libtpu", libtpu)

    def add_gpus(self, name, count, *, plugin="0.7.2"):
        self.write("/dev/nvidiactl")
        for number in range(count):
            self.write(f"/dev/nvidia{number}")
            self.write(
                f"/proc/driver/nvidia/gpus/0000:0{number}:00.0/information", f"Model: \t {name}\n"
            )
        if plugin:
            self.install("jax-cuda12-plugin", plugin)

    def add_process(self, pid, command, *, holds=None, locks=None):
        folder = self.write(f"/proc/{pid}/cmdline", command.replace(" ", "\0")).parent
        if holds:
            (folder / "fd").mkdir()
            (folder / "fd" / "7").symlink_to(holds)
        if locks:
            device, inode = locks.stat().st_dev, locks.stat().st_ino
            file = f"{os.major(device):02x}:{os.minor(device):02x}:{inode}"
            self.write("/proc/locks", f"1: POSIX  ADVISORY  WRITE {pid} {file} 0 EOF\n")
