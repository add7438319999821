"""Google Cloud's metadata server. Callers ask only with a TPU, or a GPU on Google Cloud."""

import http.client

from tpukit.runtime.host import Host, within


def read_metadata(host: Host, keys: list[str], *, seconds: float) -> dict[str, str]:
    """The values of those keys under `instance/` that exist. `OSError` if it cannot tell."""
    address = (
        host.variable("GCE_METADATA_HOST")
        or host.variable("GCE_METADATA_IP")
        or "metadata.google.internal"
    )

    def read(key: str) -> str | None:
        # http.client, since it ignores proxy settings and follows no redirect.
        connection = http.client.HTTPConnection(address, timeout=seconds)
        try:
            path = f"/computeMetadata/v1/instance/{key}"
            connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
            with connection.getresponse() as reply:
                if reply.status == 404:
                    return None
                if reply.status != 200 or reply.getheader("Metadata-Flavor") != "Google":
                    raise OSError(f"HTTP {reply.status}, and no metadata")
                return reply.read().decode(errors="replace").strip()
        except http.client.HTTPException as error:
            raise OSError(f"a malformed reply: {error!r}") from error
        finally:
            connection.close()

    # One deadline for all, the name look-up included, which a socket's timeout leaves out.
    values = within(seconds, lambda: {key: read(key) for key in keys})
    return {key: value for key, value in values.items() if value is not None}
