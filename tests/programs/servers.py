"""Servers on loopback for tests/fleet.rs: `servers.py clickhouse|pyroscope FOLDER`.

`clickhouse` puts as much of ClickHouse's HTTP interface as prof uses before chdb, which is the real engine.
`pyroscope` is a mock. It checks what Pyroscope's distributor checks, and keeps each profile as a file.

The port goes to FOLDER/port. Files in FOLDER change what it does:
  tls.pem       It speaks TLS, with this key and certificate.
  credentials   It wants this `Authorization` header.
  down          It answers 503.
  mute          It does what is asked, and hangs up on the last request of an upload.
  stall         The same, but it makes the file `stalled`, and waits until `stall` is gone.
  strict        Pyroscope refuses all profiles as too old.
"""

import gzip
import json
import os
import re
import ssl
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

ONE_AT_A_TIME = threading.Lock()


def note(name, line):
    with open(name, "a") as log:
        print(line, file=log)


class ClickHouse:
    def __init__(self):
        from chdb.session import Session

        self.session = Session("db")

    def answer(self, url, headers, body):
        settings = dict(parse_qsl(url.query))
        statement, database = settings.pop("query", None), settings.pop("database", "default")
        settings.pop("wait_end_of_query", None)
        note("statements", " ".join((statement or body.decode()).split()))
        try:
            self.session.query(f"USE `{database}`")
            if statement is None:
                return 200, self.session.query(body.decode(), "TabSeparated").bytes(), False
            statement, data_format = statement.split(" FORMAT ")
            clause = ", ".join(f"{name} = {value}" for name, value in settings.items())
            insert = self.session.send_insert(f"{statement} SETTINGS {clause}", data_format)
            insert.append(body)
            rows = insert.finish().rows_written
            note("inserts", f"{statement.split()[2]} {rows} {headers['Content-Length']}")
            return 200, b"", "_samples" in statement
        except RuntimeError as error:
            return 404 if "UNKNOWN_TABLE" in str(error) else 500, str(error).encode(), False


def fields(message, wanted):
    """The values of one field of a protocol buffer that has only strings and messages."""
    at, values = 0, []
    while at < len(message):
        assert message[at] & 0x87 == 2
        number, length, shift = message[at] >> 3, 0, 0
        while shift == 0 or message[at] & 0x80:
            at += 1
            length, shift = length | (message[at] & 0x7F) << shift, shift + 7
        values += [message[at + 1:at + 1 + length]] if number == wanted else []
        at += 1 + length
    return values


class Pyroscope:
    count = 0

    def answer(self, url, headers, body):
        assert (url.path, headers["Content-Type"]) == ("/push.v1.PusherService/Push", "application/proto")
        if Path("strict").exists():
            return 400, b'{"code":"invalid_argument","message":"profile is outside of ingestion window"}', False
        burst = 0
        for series in fields(body, 1):
            pairs = [(fields(pair, 1)[0].decode(), fields(pair, 2)[0].decode()) for pair in fields(series, 1)]
            labels = dict(pairs)
            assert len(labels) == len(pairs) <= 30 and labels["service_name"]
            assert all(re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII) for name in [*labels, labels["__name__"]])
            assert all(len(value.encode()) <= 2048 for value in labels.values())
            for sample in fields(series, 2):
                (profile,), (name,) = fields(sample, 1), fields(sample, 2)
                burst += len(gzip.decompress(profile))
                self.count += 1
                file = f"{self.count}.pb.gz"
                Path(file).write_bytes(profile)
                about = {"file": file, "id": str(uuid.UUID(name.decode())), "labels": labels}
                note("profiles", json.dumps({**about, "tenant": headers["X-Scope-OrgID"]}))
        assert 0 < burst <= 2 << 20
        return 200, b"", True


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        given, ends_upload = self.headers["Authorization"], False
        if Path("down").exists():
            status, answer = 503, b"down for now"
        elif Path("credentials").exists() and Path("credentials").read_text() != given:
            status, answer = 401, f"refused: {given}".encode()
        else:
            with ONE_AT_A_TIME:
                status, answer, ends_upload = ENGINE.answer(urlsplit(self.path), self.headers, body)
        if ends_upload and (Path("mute").exists() or Path("stall").exists()):
            note("answers", "none")
            while Path("stall").exists():
                Path("stalled").touch()
                time.sleep(0.02)
            self.close_connection = True
            return
        note("answers", status)
        self.send_response(status)
        if len(answer) > 1000 and "gzip" in self.headers.get("Accept-Encoding", ""):
            answer = gzip.compress(answer, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


os.chdir(sys.argv[2])
ENGINE = {"clickhouse": ClickHouse, "pyroscope": Pyroscope}[sys.argv[1]]()
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if Path("tls.pem").exists():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("tls.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
Path("answers").touch()
Path("port").write_text(f"{server.server_port}\n")
server.serve_forever()
