"""The kubelet's end of `kubectl exec`, over the WebSocket protocol v5.channel.k8s.io."""

import json
import socketserver
import ssl
import threading
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = 0, 1, 2, 3, 255


class ExecServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, folder, container_of):
        self.context, self.container_of = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), container_of
        self.context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        super().__init__(("127.0.0.1", 0), _Session)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


class _Session(socketserver.BaseRequestHandler):
    def handle(self):
        from wsproto import ConnectionType, WSConnection
        from wsproto.events import AcceptConnection, RejectConnection

        self._protocol, self._turn = WSConnection(ConnectionType.SERVER), threading.Lock()
        with suppress(OSError, StopIteration), self.server.context.wrap_socket(self.request, True) as self._line:
            events = self._events()
            target = urlsplit(next(events).target)
            container = self.server.container_of(target.path.split("/")[3])
            if not container or not container.pid:
                return self._send(RejectConnection(status_code=500))
            self._send(AcceptConnection(subprotocol="v5.channel.k8s.io"))
            with container.execute(parse_qs(target.query)["command"]) as process:
                try:
                    self._feed(events, process.stdin)
                    self._relay(process)
                finally:
                    process.kill()
        return None

    def _events(self):
        while data := self._line.recv(1 << 16):
            self._protocol.receive_data(data)
            yield from self._protocol.events()

    def _feed(self, events, stdin):
        """All of it before any output, as one TLS connection cannot be read and written by two threads."""
        from wsproto.events import BytesMessage

        message = b""
        for event in (each for each in events if isinstance(each, BytesMessage)):
            message += event.data
            if event.message_finished:
                if message[0] == _CLOSE:
                    break
                with suppress(BrokenPipeError):
                    stdin.write(message[1:])
                message = b""
        stdin.close()

    def _relay(self, process):
        errors = threading.Thread(target=self._pump, args=(process, process.stderr, _STDERR))
        errors.start()
        self._pump(process, process.stdout, _STDOUT)
        errors.join()
        code = process.wait()
        causes = [{"reason": "ExitCode", "message": str(code if code > 0 else 128 - code)}]
        failure = {"status": "Failure", "reason": "NonZeroExitCode", "message": "", "details": {"causes": causes}}
        self._say(_STATUS, json.dumps(failure if code else {"status": "Success"}).encode())
        next(self._events())

    def _pump(self, process, source, channel):
        try:
            while data := source.read(1 << 15):
                self._say(channel, data)
        except OSError:
            process.stdout.close()

    def _say(self, channel, data):
        from wsproto.events import BytesMessage

        self._send(BytesMessage(bytes([channel]) + data))

    def _send(self, event):
        with self._turn:
            self._line.sendall(self._protocol.send(event))
