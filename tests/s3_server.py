"""moto's S3 server in a process of its own on loopback, with a log of its requests and errors on demand."""

import json
import re
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

# With all of these, no client looks for a metadata service or a profile.
VARIABLES = {"AWS_ACCESS_KEY_ID": "right", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_REGION": "us-east-1"}
VARIABLES |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": "/dev/null", "NO_PROXY": "127.0.0.1"}


class S3Server:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"

    def inject(self, **faults):
        """`every` nth request fails in one of three ways, and so does each that matches `refused`.

        Return the requests since the last call, each as its method, its path and the range of bytes that it got.
        """
        request = urllib.request.Request(f"{self.endpoint}/_faults", json.dumps(faults).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return json.load(answer)


@contextmanager
def started():
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield S3Server(int(process.stdout.readline()))
        finally:
            process.kill()


def main():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    s3, faults, log, count = create_backend_app("s3"), {}, [], iter(range(1, 10**9))

    def error(status, code):
        return Response(f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>", status)

    @Request.application
    def application(request):
        if request.path == "/_faults":
            faults.clear()
            faults.update(json.loads(request.get_data()))
            seen, log[:] = [*log], []
            return Response(json.dumps(seen))
        turn, rest = divmod(next(count), faults.get("every", 10**9))
        if "Credential=right/" not in request.headers.get("Authorization", ""):
            return error(403, "InvalidAccessKeyId")
        if re.search(faults.get("refused", "$^"), f"{request.method} {request.path}") or (not rest and turn % 3):
            request.get_data()
            return error(503, "SlowDown") if turn % 2 else error(500, "InternalError")
        response = Response.from_app(s3, request.environ, buffered=True)
        span = re.match(r"bytes (\d+)-(\d+)", response.headers.get("Content-Range", ""))
        log.append([request.method, request.path, span and [int(span[1]), int(span[2]) + 1]])
        if not rest and span:  # The connection breaks in mid-answer.
            response.response = [response.get_data()[:-1]]
        return response

    server = make_server("127.0.0.1", 0, application, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
