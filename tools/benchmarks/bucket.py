"""A folder that nginx serves over TLS as if it were a bucket, so fast that it is no bottleneck.

It ignores signatures. It takes GET, HEAD, PUT and DELETE, and lists only what `list_once` noted.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from tools import certificates, nginx, servers
from tools.link import Counters

NAME = "bucket"

# With `reuseport`, connections are spread evenly over nginx's workers.
_SITE = """
log_format sizes $body_bytes_sent;
access_log sizes.log sizes;
server {{
    listen 127.0.0.1:{port} ssl reuseport backlog=1024;
    {tls}
    keepalive_requests 1000000;
    output_buffers 1 256k;
    client_max_body_size 0;
    root {folder};
    location = /{name} {{ try_files /listings/$arg_prefix =501; }}
    location /{name}/ {{
        autoindex on;
        dav_methods PUT DELETE;
        create_full_put_path on;
        add_header x-amz-checksum-crc32 $http_x_amz_checksum_crc32;
    }}
}}
"""
_LISTED = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>{}</LastModified></Contents>"
_LISTING = "<ListBucketResult><IsTruncated>false</IsTruncated>{}</ListBucketResult>"


class Bucket:
    """The running server. It counts requests and bytes with the same methods as a `Link`."""

    def __init__(self, folder: Path, port: int, tls: certificates.Certificates) -> None:
        self.objects = folder / NAME
        self.endpoint = f"https://127.0.0.1:{port}"
        self.tls = tls
        self._listings, self._log = folder / "listings", folder / "nginx" / "sizes.log"
        self.objects.mkdir()
        self._listings.mkdir()

    def list_once(self, name: str) -> None:
        """Answer S3's listing of a folder of objects with the files that it holds now."""
        items = "".join(
            _LISTED.format(f"{name}/{path.name}", path.stat().st_size, "2025-01-01T00:00:00Z")
            for path in sorted((self.objects / name).iterdir())
        )
        (self._listings / quote(f"{name}/", safe="")).write_text(_LISTING.format(items))

    def reset(self) -> None:
        self._log.write_bytes(b"")

    def counters(self) -> Counters:
        sizes = [*map(int, self._log.read_bytes().split())]
        return Counters(len(sizes), sum(sizes), uploaded_bytes=0, connections=0, faults=0)


@contextmanager
def serving(folder: Path) -> Iterator[Bucket]:
    """Serve an empty bucket from a new folder."""
    folder.mkdir()
    (port,) = servers.free_ports(1)
    tls = certificates.issue(folder / "tls")
    site = _SITE.format(port=port, tls=nginx.tls_directives(tls), folder=folder, name=NAME)
    with nginx.running(folder / "nginx", site, port):
        yield Bucket(folder, port, tls)
