"""The child process behind `Profile.xprof`, and the only file that imports XProf.

XProf's own command also opens a gRPC port for distributed workers, which one trace does not need.
"""

import os
import shutil
import sys
import threading


def main(folder: str, ready: str) -> None:
    from cheroot import wsgi
    from xprof import profile_plugin, server

    context = server.TBContext(folder, server.DataProvider(folder), server.TBContext.Flags(False))
    context.hide_capture_profile_button = True
    site = wsgi.Server(
        ("127.0.0.1", 0), server.make_wsgi_app(profile_plugin.ProfilePlugin(context))
    )
    site.prepare()
    print(f"{ready}{site.bind_addr[1]}", flush=True)
    os.dup2(2, 1)  # Nobody reads that pipe any more, and it would fill.
    threading.Thread(target=site.serve, daemon=True).start()
    sys.stdin.read()  # Ends when the parent does, even if it was killed.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
