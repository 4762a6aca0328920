"""An `ssh` for faults. It runs the command on this machine, and a test decides how each login goes."""

import os
import signal
import sys

_SCRIPT = """\
#!/bin/bash
cd "$(dirname "$0")"
if [ "$1" = -O ]; then
    [ -e shared ] || { echo 'No ControlPath specified for "-O" command' >&2; exit 255; }
    exit $(<shared)
fi
host=${@: -2:1}
echo "$host $$" >>logins
. ./behaviour
# Like sshd, give the command pipes of its own, which close when this process is killed.
exec "$python" -S link.py "${@: -1}"
"""

_LINK = """\
import os, subprocess, sys, threading
remote = subprocess.Popen(sys.argv[1], shell=True, stdin=-1, stdout=-1, bufsize=0, start_new_session=True)
def copy(source, target):
    try:
        while data := os.read(source, 1 << 16):
            os.write(target, data)
    except OSError:
        os.close(source)
    else:
        os.close(target)
threading.Thread(target=copy, args=(0, remote.stdin.fileno()), daemon=True).start()
copy(remote.stdout.fileno(), 1)
os._exit(remote.wait())
"""

_RENAME = """\
import os
real = os.uname()
os.uname = lambda: os.uname_result((real[0], os.environ.get("FAKE_HOST", real[1]), *real[2:]))
"""


class FakeSsh:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        (folder / "ssh").write_text(_SCRIPT)
        (folder / "ssh").chmod(0o755)
        (folder / "link.py").write_text(_LINK)
        (folder / "sitecustomize.py").write_text(_RENAME)
        (folder / "logins").touch()
        (folder / ".bash_profile").write_text(f"PATH={folder}:$PATH")
        self.behave("")
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        self.settings = {"via": "login", "python": sys.executable}

    def behave(self, shell):
        """Shell lines to run at each login. `$host` is the destination, and FAKE_HOST names the machine."""
        start = f"python={sys.executable}; export HOME=$PWD PYTHONPATH=$PWD FAKE_HOST=$host\n"
        (self.folder / "next").write_text(start + shell)
        (self.folder / "next").rename(self.folder / "behaviour")

    def logins(self):
        return [line.split()[0] for line in (self.folder / "logins").read_text().splitlines()]

    def signal(self, number=signal.SIGKILL):
        """Break, or freeze, the newest connection from the front end."""
        lines = [line.split() for line in (self.folder / "logins").read_text().splitlines()]
        os.kill(next(int(pid) for host, pid in lines[::-1] if host == "login"), number)
