"""Health over plain HTTP, for probes that hold no certificate. It tells nothing but yes or no."""

from collections.abc import Callable
from wsgiref.types import StartResponse, WSGIEnvironment

from dasgd_node.deploy.serving import Application
from dasgd_node.transport import node_pb2 as pb

ALIVE, READY = "/healthz", "/readyz"


def health_page(status: Callable[[], pb.StatusReply]) -> Application:
    def page(request: WSGIEnvironment, start: StartResponse) -> list[bytes]:
        now = status()
        # A node that waits for its peers is alive: restarting it would not bring them.
        verdicts = {
            ALIVE: not now.hung,
            READY: not now.hung and now.state not in ("loading", "waiting"),
        }
        verdict = verdicts.get(request["PATH_INFO"])
        answer = {True: "200 OK", False: "503 Service Unavailable", None: "404 Not Found"}[verdict]
        start(answer, [("Content-Type", "text/plain")])
        return [f"{answer}\n".encode()]

    return page
