"""What stands around the real registry: its token server, and a front that counts and breaks."""

import base64
import http.client
import json
import random
import select
import socket
import ssl
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import snapfs
from tests.oci.archives import file, tar
from tools.registry import PASSWORD, USER

BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
IDENTITY = "an-identity-token"
NOISE = random.Random(0).randbytes(1_500_000)
LAYERS = tar(file("big", NOISE), file("secret")), tar(file(".wh.secret")), tar(file("top", b"t"))


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # The handler is used again for the connection's next request.
        self.server.seen.append((self.path, dict(self.headers)))
        self.server.answer(self)

    do_POST = do_CONNECT = do_GET

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), cut=None):
        """Send a reply. With `cut`, the connection ends after that many bytes of the body."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])
        self.close_connection = cut is not None
        return True

    def upstream(self, port, without=()):
        """Return what the server on `port` answers to this request."""
        headers = {name: value for name, value in self.headers.items() if name not in without}
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", self.path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read(), dict(response.headers)

    def tunnel(self, port):
        with socket.create_connection(("127.0.0.1", port)) as far:
            self.reply(200, headers={"Content-Length": None}, cut=0)
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


@contextmanager
def serving(answer, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.answer, server.seen = answer, []
        server.host = f"127.0.0.1:{server.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate, tls.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class Front:
    """Passes requests on to a registry, unless `fault(request)` answers them and returns true."""

    def __init__(self, port):
        self.port = port
        self.fault = lambda request: False

    def __call__(self, request):
        if not self.fault(request):
            request.reply(*request.upstream(self.port))


class Tokens:
    """A token server. Anyone may pull from public/, and USER may pull everything."""

    def __init__(self, certificates):
        self.certificates = certificates
        self.issued = []
        self.expires_in = 300

    def settings(self, host):
        authority = self.certificates.certificate.with_name("authority.pem")
        names = {"service": "the registry", "issuer": "tests"}
        return names | {"realm": f"http://{host}/token?a=b", "rootcertbundle": str(authority)}

    def __call__(self, request):
        given, field = request.headers.get("Authorization"), "token"
        fields = parse_qs(urlsplit(request.path).query)
        if request.command == "POST":
            fields, field = parse_qs(request.body.decode()), "access_token"
            proof = fields["grant_type"], fields["refresh_token"]
            given = BASIC if proof == (["refresh_token"], [IDENTITY]) else "wrong"
        if given not in (None, BASIC):
            return request.reply(401, {"details": f"{given} is wrong"})
        names = [scope.split(":")[1] for scope in fields["scope"]]
        token = self.sign(fields["service"][0], *(n for n in names if given or "public/" in n))
        return request.reply(200, {field: token, "expires_in": self.expires_in})

    def sign(self, service, *names):
        def encode(part):
            data = part if isinstance(part, bytes) else json.dumps(part).encode()
            return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

        certificate = "".join(self.certificates.certificate.read_text().splitlines()[1:-1])
        access = [{"type": "repository", "name": name, "actions": ["pull"]} for name in names]
        claims = {"iss": "tests", "aud": service, "exp": int(time.time()) + 300, "access": access}
        claims["jti"] = str(len(self.issued))
        text = f"{encode({'typ': 'JWT', 'alg': 'RS256', 'x5c': [certificate]})}.{encode(claims)}"
        command = ["openssl", "dgst", "-sha256", "-sign", self.certificates.key]
        signature = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        self.issued.append(f"{text}.{encode(signature.stdout)}")
        return self.issued[-1]


def pull(server, name="team/app", ref="image"):
    return snapfs.Client().publish(ref, rootfs=f"docker://{server.host}/{name}")


def asked(server):
    """Return the kinds of the requests since the last call: manifests or blobs."""
    kinds = [path.split("/")[-2] for path, _ in server.seen]
    server.seen.clear()
    return kinds
